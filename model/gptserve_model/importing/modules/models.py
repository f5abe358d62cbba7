"""From a `LanguageModule` to what is served: its recorded graph, or else the module itself."""

import inspect
import logging
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import RecordingError
from gptserve_model.language_module import LanguageModule
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def model_of(
    name: str, lm: LanguageModule, tokenizer: Tokenizer | None, defaults: GenerationDefaults
) -> Model | ModuleModel:
    """A `Model` if the module can be recorded. Either may share its tensors with `lm`."""
    # It is imported late, so that a start from a checkpoint does not wait for the recorder.
    from gptserve_model.importing.recording.record import record

    if lm.last_logits:
        code = inspect.unwrap(type(lm.module).forward).__code__
        reason = (
            f"`forward` at {code.co_filename}:{code.co_firstlineno} gives only the last position's logits"
        )
        return ModuleModel(name, lm, tokenizer, defaults, reason)
    try:
        recording = record(lm)
    except RecordingError as error:
        return ModuleModel(name, lm, tokenizer, defaults, str(error))
    log.info(
        "Recorded %s. Over %d tokens, its log-probabilities differ from the module's by at most %.1e.",
        name, recording.tokens_compared, recording.error,
    )  # fmt: skip
    return Model(name, recording.graph, recording.weights, tokenizer, defaults)


def in_precision_of(originals: Iterable[Tensor], model: Model) -> Model:
    """The recorder works in float32. Weights that came in 16 bits go back, unless that would round them."""
    dtypes = {tensor.dtype for tensor in originals}
    if not dtypes & {torch.bfloat16, torch.float16}:
        return model
    dtype = torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16
    weights = dict(model.weights)
    for name, tensor in weights.items():
        if model.graph.tensors[name].trainable and torch.equal(narrow := tensor.to(dtype), tensor):
            weights[name] = narrow
    return replace(model, weights=weights)
