"""Writes a `ModelConfig`'s model as transformers' GPT-2, Llama or Qwen3, whichever can say it."""

from functools import reduce
from pathlib import Path
from typing import Any

import torch

from gptserve_model.config import Activation, ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import write_safetensors
from gptserve_model.weights import Weights, weight_shapes

CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}
# Our name for a module, and theirs. Several of theirs are joined by rows.
GPT2_MODULES = {
    "embedding": ["wte"],
    "positions": ["wpe"],
    "attention_norm": ["ln_1"],
    "qkv": ["attn.c_attn"],
    "attention_out": ["attn.c_proj"],
    "mlp_norm": ["ln_2"],
    "mlp_in": ["mlp.c_fc"],
    "mlp_out": ["mlp.c_proj"],
    "final_norm": ["ln_f"],
    "head": ["lm_head"],
}
LLAMA_MODULES = {
    "embedding": ["embed_tokens"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp_in": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_out": ["mlp.down_proj"],
    "final_norm": ["norm"],
    "head": ["lm_head"],
}


def write_as_usual_class(name: str, config: ModelConfig, weights: Weights, folder: Path) -> dict[str, Any]:
    """Writes the weights, and returns what config.json must say."""
    nearest = usual_config(name, config)
    # A merged adapter leaves some matrices wider than the rest, and transformers loads all in one precision.
    options, dtype = _options(nearest), reduce(torch.promote_types, (x.dtype for x in weights.values()))
    write_safetensors(folder / "model.safetensors", _tensors(weights, nearest, dtype), {"format": "pt"})
    about = {"architectures": [CLASSES[options["model_type"]]], "dtype": str(dtype).removeprefix("torch.")}
    return options | about


def usual_config(name: str, config: ModelConfig) -> ModelConfig:
    """`config` as the class has it, with any biases that it adds. A feature that it lacks is refused."""
    nearest = _nearest(config)
    for field, ours in config:
        absent_bias = field.endswith("_bias") and not ours  # Zeros will do.
        if ours != getattr(nearest, field) and not absent_bias:
            family = _options(nearest)["model_type"]
            raise ModelError(f"{name} has {field} = {ours!r:.60}, which transformers' {family} lacks")
    return nearest


def _nearest(config: ModelConfig) -> ModelConfig:
    """`config`, with each option that the class does not have set to what the class does."""
    fixed: dict[str, Any] = {
        "norm_placement": "pre", "final_norm": True, "rotary_stretch": None, "head_bias": False,
        "attention_scale": None, "embedding_scale": 1.0,
    }  # fmt: skip
    if config.positions == "rotary":
        fixed |= {"norm": "rmsnorm", "gated": True, "norm_bias": False}
        fixed |= dict.fromkeys(
            ["qkv_bias", "attention_out_bias"], config.qkv_bias or config.attention_out_bias
        )
        fixed["mlp_bias"] = config.mlp_bias and not config.qk_norm
    else:
        fixed |= {"norm": "layernorm", "gated": False, "positions": "learned", "qk_norm": False}
        fixed |= {"kv_heads": config.heads, "head_size": config.width // config.heads}
        fixed |= dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias"], True)
    return config.model_copy(update=fixed)


def _options(config: ModelConfig) -> dict[str, Any]:
    activation = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
    common = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tied}
    if config.positions != "rotary":
        return common | {
            "model_type": "gpt2",
            "n_positions": config.context,
            "n_embd": config.width,
            "n_layer": config.layers,
            "n_head": config.heads,
            "n_inner": config.mlp_width,
            "activation_function": activation,
            "layer_norm_epsilon": config.norm_eps,
        }
    return common | {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.mlp_width,
        "hidden_act": activation,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rotary_base,
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
    }


def _tensors(weights: Weights, config: ModelConfig, dtype: torch.dtype) -> Weights:
    tensors = {}
    for ours, shape in weight_shapes(config).items():
        tensor = weights[ours] if ours in weights else torch.zeros(shape, dtype=dtype)
        parts = their_parts(config, ours)
        for name, part in zip(parts, tensor.split(list(parts.values())), strict=True):
            tensors[name] = part.t() if is_conv1d(config, ours) else part
    return tensors


def their_parts(config: ModelConfig, ours: str) -> dict[str, int]:
    """The tensors of the class that make up one of ours, each with the count of our rows that it has."""
    gpt2 = config.positions != "rotary"
    *layer, module, kind = ours.split(".")
    prefix = "" if module == "head" else "transformer." if gpt2 else "model."
    prefix += f"{'h' if gpt2 else 'layers'}.{layer[1]}." if layer else ""
    names = [f"{prefix}{part}.{kind}" for part in (GPT2_MODULES if gpt2 else LLAMA_MODULES)[module]]
    if len(names) == 3:
        rows = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
    else:
        rows = [weight_shapes(config)[ours][0] // len(names)] * len(names)
    return dict(zip(names, rows, strict=True))


def is_conv1d(config: ModelConfig, ours: str) -> bool:
    """Whether the class stores this tensor transposed, as GPT-2 does the matrices of its layers."""
    return config.positions != "rotary" and ours.startswith("layers.")
