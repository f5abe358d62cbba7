"""Has transformers read a folder or a GGUF file into its own module, with all that goes with it."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from torch import nn

from gptserve_model.config import GenerationDefaults, Origin
from gptserve_model.formats.huggingface.adapter import read_adapter_config, with_adapter
from gptserve_model.formats.huggingface.config import parse_config, stated_context
from gptserve_model.formats.huggingface.folder import CONFIG, GENERATION_CONFIG, ModelFolder
from gptserve_model.formats.huggingface.quiet import failing_as, running_transformers
from gptserve_model.formats.huggingface.tokenizer import (
    TheirTokenizer,
    convert_tokenizer,
    defaults_from,
    load_tokenizer,
)
from gptserve_model.formats.huggingface.weights import Precisions, TheirModel, build_module, read_tensors
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import check_weights

log = logging.getLogger(__name__)

UNSTATED_CONTEXT = 2048  # BLOOM and Mamba, whose configs state none, were trained on this many tokens.
TOKENIZER_SETTINGS = ("padding_side", "truncation_side", "split_special_tokens")


@dataclass(frozen=True)
class Pretrained:
    """A float32 module of transformers, and what its files say besides."""

    module: TheirModel
    context: int
    precisions: Precisions
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    origin: Origin


def download_weights(base: ModelFolder, adapter: ModelFolder | None) -> None:
    """Only once the settings are known to be ones that we can run, because weights are large."""
    if not any(folder and folder.hub_name for folder in (base, adapter)):
        return
    with running_transformers(), failing_as("the model cannot be read"):
        stated_context(parse_config(base.settings(CONFIG)))
        if adapter:
            read_adapter_config(adapter)
    if adapter:
        adapter.adapter_weights()
    base.model_weights()


def read_folder(base: ModelFolder, adapter: ModelFolder | None = None) -> Pretrained:
    with running_transformers(), failing_as("the model cannot be read"):
        config = parse_config(base.settings(CONFIG))
        context = stated_context(config) or UNSTATED_CONTEXT
        tensors = read_tensors(base.model_weights())
        precisions = Precisions.of(tensors)
        module = build_module(config, tensors)
        if adapter:
            with failing_as("the adapter cannot be read"):
                module = with_adapter(module, adapter, context)
        text_folder = adapter if adapter and adapter.has_tokenizer else base
        with failing_as("the tokenizer cannot be read"):
            tokenizer = load_tokenizer(text_folder) if text_folder.has_tokenizer else None
        sources = _sources_of_defaults(base)
        # An adapter that has taught its base to chat may end a turn with another token.
        if adapter and (generation := adapter.settings(GENERATION_CONFIG)):
            sources[0] = sources[0] | generation
        return pretrained_of(module, precisions, tokenizer, sources)


def pretrained_of(
    module: TheirModel, precisions: Precisions, theirs: TheirTokenizer | None, sources: list[dict[str, Any]]
) -> Pretrained:
    """`sources` may name special tokens. The first is the generation config."""
    parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.numel()}
    check_weights({name: tuple(tensor.shape) for name, tensor in parameters.items()}, parameters)
    rows = _vocab_size(module)
    with failing_as("the tokenizer cannot be read"):
        tokenizer = None if theirs is None else convert_tokenizer(theirs, rows)
    defaults = defaults_from(sources, theirs, rows)
    return Pretrained(
        module, _context(module), precisions, tokenizer, defaults, _origin(module, theirs, sources[0])
    )


def read_text_parts(folder: ModelFolder) -> tuple[Tokenizer, GenerationDefaults]:
    with running_transformers(), failing_as("the tokenizer cannot be read"):
        theirs = load_tokenizer(folder)
        rows = max(theirs.get_vocab().values()) + 1
        return convert_tokenizer(theirs, rows), defaults_from(_sources_of_defaults(folder), theirs, rows)


def _sources_of_defaults(folder: ModelFolder) -> list[dict[str, Any]]:
    config = folder.settings(CONFIG)
    text = config.get("text_config")
    return [folder.settings(GENERATION_CONFIG), config, text if isinstance(text, dict) else {}]


def _vocab_size(module: TheirModel) -> int:
    """The head of a multimodal model may have no rows for the ids that stand for pictures."""
    head = module.get_output_embeddings()
    return len(head.weight) if isinstance(head, nn.Linear) else module.config.get_text_config().vocab_size


def _context(module: TheirModel) -> int:
    if not (context := stated_context(module.config)):
        log.info("The model states no context, so it gets one of %d tokens.", UNSTATED_CONTEXT)
        return UNSTATED_CONTEXT
    # Some tables of positions keep a row for padding, and begin after it.
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding)]
    tables = [table for table in tables if table is not module.get_input_embeddings()]
    padded = [table.padding_idx for table in tables if table.num_embeddings == context]
    return context - max((row + 1 for row in padded if row is not None), default=0)


def _origin(module: TheirModel, tokenizer: TheirTokenizer | None, generation: dict[str, Any]) -> Origin:
    # A head that was saved or trained apart is no longer tied, whatever the folder's config says.
    head = module.get_output_embeddings()
    if isinstance(head, nn.Linear) and head.weight is not module.get_input_embeddings().weight:
        for config in (module.config, module.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False
    settings = {} if tokenizer is None else {name: getattr(tokenizer, name) for name in TOKENIZER_SETTINGS}
    config = json.loads(module.config.to_json_string(use_diff=False))
    return Origin(config=config, generation_config=generation, tokenizer_config=settings)
