"""Has transformers read a folder, and checks that our model of it computes the same."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.formats.huggingface.adapter import attach_adapter, merge_adapter, read_adapter_config
from gptserve_model.formats.huggingface.config import convert_config, parse_config
from gptserve_model.formats.huggingface.folder import CONFIG, ModelFolder
from gptserve_model.formats.huggingface.tokenizer import convert_tokenizer, load_tokenizer, read_defaults
from gptserve_model.formats.huggingface.weights import (
    build_module,
    precisions_of,
    read_tensors,
    take_weights,
)
from gptserve_model.from_config import graph_of
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import Converted, with_derived

log = logging.getLogger(__name__)

PROBE_TOKENS = 32
PROBE_SPAN = 4096  # Positions are spread this far. Further out, float32's rounding of the angles shows.
# This is a share of the largest logit. Rounding gives under 1e-5 on GPT-2 and SmolLM2, so the margin is wide.
LOGIT_TOLERANCE = 1e-3

# transformers' verbosity, and torch's default dtype while it builds a model, belong to the whole process.
_TRANSFORMERS_LOCK = threading.Lock()


def download_weights(base: ModelFolder, adapter: ModelFolder | None) -> None:
    """Check that we can run the settings, and only then download the weights, which are large."""
    with _running_transformers():
        convert_config(parse_config(base.settings(CONFIG)))
        if adapter:
            read_adapter_config(adapter)
    if adapter:
        adapter.adapter_weights()
    base.model_weights()


def convert_model(base: ModelFolder, adapter: ModelFolder | None) -> Model:
    log.info(
        "Reading %s with transformers%s.", base.identity, ", and its adapter with peft" if adapter else ""
    )
    with _running_transformers():
        their_config = parse_config(base.settings(CONFIG))
        config = convert_config(their_config)
        tensors = read_tensors(base.model_weights())
        module, precisions = build_module(their_config, config, tensors), precisions_of(tensors)
        del tensors

        ids, positions = _probe(config)
        if adapter:
            with _reading("the adapter"):
                adapted = attach_adapter(module, adapter, read_adapter_config(adapter))
                expected = _their_logits(adapted, ids, positions)
                module = merge_adapter(adapted)
        else:
            with _in_float32(module):
                expected = _their_logits(module, ids, positions)
        config, weights = take_weights(module, config, precisions)

        text_folder = adapter if adapter and adapter.has_tokenizer else base
        with _reading("the tokenizer"):
            theirs = load_tokenizer(text_folder) if text_folder.has_tokenizer else None
            tokenizer = None if theirs is None else convert_tokenizer(theirs, config.vocab_size)
        model = Model(
            base.identity, config, weights, tokenizer, read_defaults(base, theirs, config.vocab_size)
        )
        _check_logits(model, ids, positions, expected)
    return model


def convert_text_parts(folder: ModelFolder) -> tuple[Tokenizer, GenerationDefaults]:
    with _running_transformers(), _reading("the tokenizer"):
        theirs = load_tokenizer(folder)
        rows = max(theirs.get_vocab().values()) + 1
        return convert_tokenizer(theirs, rows), read_defaults(folder, theirs, rows)


@contextmanager
def _running_transformers() -> Iterator[None]:
    """Silence transformers, whose output would break a log, and restore the caller's random state after."""
    output: Any = transformers.logging  # It has no annotations.
    with (
        _TRANSFORMERS_LOCK,
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.no_grad(),
    ):
        verbosity, had_bars = output.get_verbosity(), output.is_progress_bar_enabled()
        output.set_verbosity(logging.CRITICAL)
        output.disable_progress_bar()
        try:
            with _reading("the model"):
                yield
        finally:
            output.set_verbosity(verbosity)
            if had_bars:
                output.enable_progress_bar()


@contextmanager
def _reading(part: str) -> Iterator[None]:
    """Turn any failure into a ModelError that names `part`, as the libraries seldom say what they read."""
    try:
        yield
    except GptserveError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"{part} cannot be read: {type(error).__name__}: {reason:.400}") from None


def _probe(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Random ids, and their positions."""
    count = min(PROBE_TOKENS, config.context)
    ids = torch.randint(config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
    return ids, torch.linspace(0, min(PROBE_SPAN, config.context) - 1, count).round().long()


class _Float32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@contextmanager
def _in_float32(module: nn.Module) -> Iterator[None]:
    """Each weight is converted as it is used, so that a 16-bit model takes no more memory."""
    places = [(part, name) for part in module.modules() for name, _ in part.named_parameters(recurse=False)]
    for part, name in places:
        parametrize.register_parametrization(part, name, _Float32(), unsafe=True)
    yield
    for part, name in places:
        parametrize.remove_parametrizations(part, name, leave_parametrized=False)


def _their_logits(module: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
    # Without a mask, transformers takes each gap in the positions for the start of another text.
    mask = torch.ones_like(ids)
    logits: Tensor = module(input_ids=ids, position_ids=positions[None], attention_mask=mask).logits
    return logits


def _check_logits(model: Model, ids: Tensor, positions: Tensor, expected: Tensor) -> None:
    """Compare our logits with transformers'. This catches options that no check by name knows of."""
    config = model.config.model_copy(update={"context": int(positions[-1]) + 1})  # for a short rotary table
    weights = Converted(with_derived(config, model.weights), torch.float32)
    difference = (Interpreter(graph_of(config), weights, ids, positions).logits() - expected).abs().max()
    if not difference <= LOGIT_TOLERANCE * expected.abs().max():
        raise ModelError(
            f"gptserve's logits would differ from transformers' by {difference:.2g}, "
            "so its files ask for something that gptserve does not implement"
        )
