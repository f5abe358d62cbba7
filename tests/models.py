"""Small models for tests."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.model import Model
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.weights import weight_shapes

DATA = Path(__file__).parent / "data"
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


AUTHORS_NAMES = {
    r"^tok(en)?_emb": "embedding",
    r"^pos_emb": "positions",
    r"^blocks": "layers",
    r"^ln_f": "final_norm",
    r"ln1": "attention_norm",
    r"ln2": "mlp_norm",
    r"attn\.qkv(_proj)?": "qkv",
    r"attn\.out(_proj)?": "attention_out",
    r"ff(\.net)?\.0": "mlp_in",
    r"ff(\.net)?\.2": "mlp_out",
}
AUTHORS_OPTIONS = {
    "learned": {"width": 48, "head_size": 12, "mlp_width": 192, "activation": "relu", **BIASES},
    "sinusoidal": {"width": 64, "head_size": 16, "mlp_width": 256, "positions": "sinusoidal"}
    | {"tied": True, "mlp_bias": True, "norm_bias": True},
}


def authors_model(name):
    """A from-scratch model in data/, and the outputs of its author's own class."""
    config = ModelConfig(vocab_size=65, context=32, layers=2, heads=4, kv_heads=4, **AUTHORS_OPTIONS[name])
    renamed = {}
    for key, tensor in torch.load(DATA / name / "checkpoint.pt", weights_only=True).items():
        for theirs, ours in AUTHORS_NAMES.items():
            key = re.sub(theirs, ours, key)
        renamed[key] = tensor
    weights = {key: renamed[key] for key in weight_shapes(config)}
    model = Model(name, config, weights, None, GenerationDefaults())
    return model, load_file(DATA / name / "expected.safetensors")
