"""Small models for tests."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import Converted, weight_shapes

DATA = Path(__file__).parents[1] / "data"
LLAMA = {"norm": "rmsnorm", "positions": "rotary", "activation": "silu", "gated": True, "tied": True}
BIASES = dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias", "head_bias"], True)


def random_model(tokenizer=None, eos_ids=(), **options):
    """Weights large enough that every part of the model moves the logits."""
    sizes = {"vocab_size": 300, "context": 100, "width": 64, "layers": 2, "heads": 4, "mlp_width": 96}
    sizes |= {"kv_heads": options.get("heads", 4), "head_size": 16}
    config = ModelConfig(**sizes | options)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in weight_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        scale = shape[1] ** -0.5 if len(shape) == 2 else 0.2
        weights[name] = noise * scale + name.endswith("norm.weight")
    return Model("random", config, weights, tokenizer, GenerationDefaults(eos_ids=eos_ids))


def reciting_model(script, tokenizer=None, context=64, eos_ids=()):
    """A model that, whatever it is given, says script[i] after position i."""
    tokenizer = tokenizer or Tokenizer.from_characters("abcdefghijklmnopqrstuvwxyz \n")
    ids = tokenizer.encode(script) if isinstance(script, str) else script
    size = max(tokenizer.ids) + 1
    config = ModelConfig(
        vocab_size=size, context=context, width=context, layers=1,
        heads=1, kv_heads=1, head_size=8, mlp_width=8, final_norm=False,
    )  # fmt: skip
    weights = {name: torch.zeros(shape) for name, shape in weight_shapes(config).items()}
    weights["positions.weight"] = torch.eye(context)
    weights["head.weight"][ids, range(len(ids))] = 50
    return Model("reciter", config, weights, tokenizer, GenerationDefaults(eos_ids=eos_ids))


def logits(model, ids, dtype=torch.float32):
    """The interpreter's [..., tokens, vocabulary] logits, with no id ruled out."""
    return Interpreter(model.graph, Converted(model.tensors(), dtype), ids).logits()


def authors_model(name):
    """A from-scratch model in data/, and the outputs of its author's own class."""
    settings = ImportSettings(reference=DATA / name / "expected.safetensors", tokenizer="none")
    return load_model(DATA / name / "checkpoint.pt", settings), load_file(settings.reference)
