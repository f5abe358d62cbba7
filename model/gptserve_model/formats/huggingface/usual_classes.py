"""Writes a `ModelConfig`'s model as transformers' GPT-2, Llama or Qwen3, whichever can say it."""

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
    nearest = _nearest(config)
    options, dtype = _options(nearest), weights["embedding.weight"].dtype
    for field, ours in config:
        absent_bias = field.endswith("_bias") and not ours  # Zeros will do.
        if ours != getattr(nearest, field) and not absent_bias:
            raise ModelError(
                f"{name} has {field} = {ours!r:.60}, which transformers' {options['model_type']} lacks"
            )
    write_safetensors(folder / "model.safetensors", _tensors(weights, nearest, dtype), {"format": "pt"})
    about = {"architectures": [CLASSES[options["model_type"]]], "dtype": str(dtype).removeprefix("torch.")}
    return options | about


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
    gpt2, tensors = config.positions != "rotary", {}
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for ours, shape in weight_shapes(config).items():
        tensor, names = weights.get(ours, torch.zeros(shape, dtype=dtype)), _their_names(ours, gpt2)
        parts = tensor.split([queries, keys, keys]) if len(names) == 3 else tensor.chunk(len(names))
        prefix = "" if ours.startswith("head.") else "transformer." if gpt2 else "model."
        for name, part in zip(names, parts, strict=True):
            tensors[prefix + name] = part.t() if gpt2 and ours.startswith("layers.") else part
    return tensors


def _their_names(ours: str, gpt2: bool) -> list[str]:
    """The tensors that make up one of ours, without the prefix of their base model."""
    *layer, module, kind = ours.split(".")
    prefix = f"{'h' if gpt2 else 'layers'}.{layer[1]}." if layer else ""
    return [f"{prefix}{part}.{kind}" for part in (GPT2_MODULES if gpt2 else LLAMA_MODULES)[module]]
