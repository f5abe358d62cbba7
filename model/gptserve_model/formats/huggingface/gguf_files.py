"""A GGUF file, as transformers reads it: its config, its tokenizer, and its weights unpacked."""

import logging
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.config import parse_config
from gptserve_model.formats.huggingface.quiet import failing_as, running_transformers
from gptserve_model.formats.huggingface.reading import Pretrained, pretrained_of
from gptserve_model.formats.huggingface.weights import (
    Precisions,
    check_report,
    loading_options,
    outline_of,
)

log = logging.getLogger(__name__)

HALF_PRECISIONS = {"F16": torch.float16, "BF16": torch.bfloat16}


def read_gguf(path: Path) -> Pretrained:
    if not (find_spec("gguf") and find_spec("accelerate")):
        raise ModelError("it is GGUF, which needs the gguf extra: pip install '.[gguf]'")
    from gguf import GGUFReader

    # transformers looks for adapters, tokenizers and code in the folder that it is given, so that is empty.
    with (
        running_transformers(),
        failing_as("the GGUF file cannot be read"),
        tempfile.TemporaryDirectory() as empty,
    ):
        header = GGUFReader(path)
        file: dict[str, Any] = {"gguf_file": str(path.absolute()), "trust_remote_code": False}
        settings, _ = transformers.PreTrainedConfig.get_config_dict(empty, **file)
        elements = Counter[str]()
        for tensor in header.tensors:
            elements[tensor.tensor_type.name] += int(tensor.n_elements)
        outline = outline_of(parse_config(settings), elements.total())
        options = loading_options(outline.config) | file | _unpacking()
        module, report = type(outline).from_pretrained(empty, config=outline.config, **options)
        check_report(module, report)
        vars(module.config).pop("quantization_config", None)
        _warn_of_lost_scaling(header, module.config)

        theirs: Any = None
        if "tokenizer.ggml.tokens" in header.fields:
            with failing_as("the tokenizer cannot be read"):
                theirs = transformers.AutoTokenizer.from_pretrained(empty, **file)
        usual = HALF_PRECISIONS.get(elements.most_common(1)[0][0], torch.float32)
        return pretrained_of(module, Precisions({}, usual), theirs, [{}, settings])


def _unpacking() -> dict[str, Any]:
    """Releases that have this option would otherwise keep the blocks packed, and fetch kernels for them."""
    option = getattr(transformers, "GgufConfig", None)
    return {"quantization_config": option(dequantize=True)} if option else {}


def _warn_of_lost_scaling(header: Any, config: transformers.PreTrainedConfig) -> None:
    has_factors = any(tensor.name.startswith("rope_") for tensor in header.tensors)
    kinds = [field.contents() for name, field in header.fields.items() if name.endswith(".rope.scaling.type")]
    rope = getattr(config, "rope_parameters", None) or {}
    is_read = any(isinstance(kind, dict) and "factor" in kind for kind in (rope, *rope.values()))
    if (has_factors or set(kinds) - {"none"}) and not is_read:
        log.warning(
            "The GGUF file scales its rotary positions, which transformers does not read from it. "
            "Long texts will be worse than with the model that it was made from."
        )
