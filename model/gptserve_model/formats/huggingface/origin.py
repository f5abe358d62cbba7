"""Has transformers write a recorded model as the class that it came from, and checks the result."""

import json
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from gptserve_model.errors import ModelError, TextError
from gptserve_model.formats.huggingface.config import parse_config
from gptserve_model.formats.huggingface.folder import CONFIG, ModelFolder
from gptserve_model.formats.huggingface.probing import check_same_logits, probe_ids, their_logits
from gptserve_model.formats.huggingface.quiet import failing_as, running_transformers
from gptserve_model.formats.huggingface.reading import read_folder
from gptserve_model.formats.huggingface.weights import outline_of
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import PROBES, Tokenizer
from gptserve_model.weights import Converted


def write_as_its_class(model: Model, folder: Path) -> dict[str, Any]:
    """Writes the weights, in the layout of the family's own files, and returns what config.json must say."""
    assert model.origin
    with running_transformers(), failing_as(f"transformers cannot write {model.name}"):
        stored = sum(tensor.numel() for tensor in model.weights.values())
        outline = outline_of(parse_config(model.origin.config), stored)
        # The graph also has tables that the class computes for itself.
        tensors = {name: model.weights[name] for name in outline.state_dict() if name in model.weights}
        dtypes = {tensors[name].dtype for name, _ in outline.named_parameters() if name in tensors}
        dtype = reduce(torch.promote_types, dtypes)
        module = type(outline).from_pretrained(
            None, config=outline.config, state_dict=tensors, dtype=dtype, use_kernels=False
        )
        module.save_pretrained(folder)
    settings: dict[str, Any] = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
    return settings


def check_folder(model: Model, folder: Path) -> None:
    """Raises `ModelError` unless transformers reads the folder as the same model."""
    written = read_folder(ModelFolder(folder))
    ids = probe_ids(model.info.vocab_size, model.info.context)
    with running_transformers():
        ours = Interpreter(model.graph, Converted(model.weights, torch.float32), ids).logits()
        check_same_logits(their_logits(written.module, ids), ours, "transformers would compute another model")
    if _probe_tokens(written.tokenizer) != _probe_tokens(model.tokenizer):
        raise ModelError("transformers would read the exported tokenizer as another one")


def _probe_tokens(tokenizer: Tokenizer | None) -> list[list[int]]:
    tokens = []
    for text in PROBES:
        with suppress(TextError):  # A small vocabulary may have no tokens for it.
            tokens.append(tokenizer.encode(text) if tokenizer else [])
    return tokens
