"""A config.json as transformers reads it, and that as a ModelConfig. What we cannot compute is refused."""

import re
from typing import TYPE_CHECKING, Any

import torch
from pydantic import ValidationError

from gptserve_model.config import SIZE_LIMITS, Activation, ModelConfig
from gptserve_model.errors import ModelError, describe
from gptserve_model.weights import rotary_frequencies

if TYPE_CHECKING:  # The importer shares ACTIVATIONS, and must start without transformers.
    from transformers import PreTrainedConfig

FAMILIES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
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
# `dynamic` departs from `default` only beyond the context.
ROPE_TYPES = ["default", "dynamic", "linear", "llama3"]
SIZES = {
    "vocab_size": "vocab_size",
    "n_positions": "context",
    "max_position_embeddings": "context",
    "n_embd": "width",
    "hidden_size": "width",
    "n_layer": "layers",
    "num_hidden_layers": "layers",
    "n_head": "heads",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "n_inner": "mlp_width",
    "intermediate_size": "mlp_width",
}
UNSUPPORTED = {
    "auto_map": "a model's own code",
    "quantization_config": "quantised weights",
    "scale_attn_by_inverse_layer_idx": "an attention scale for each layer",
    "add_cross_attention": "cross-attention",
    "per_layer_config": "layers that differ",
}
# These cannot change the logits, and transformers never sees them. Those of the first line can name code
# for it to fetch and run. Those of the others could make it fail, or build something large, for nothing.
WITHHELD = re.compile(
    r"""
      _.* | .*implementation.* | .*kernel.* | fusion_config
    | output_.* | return_dict | use_cache | (torch_)?dtype | .*_token_id | .*label.* | problem_type
    | initializer_range | .*dropout | .*pdrop
    """,
    re.VERBOSE,
)


def parse_config(settings: dict[str, Any]) -> "PreTrainedConfig":
    """transformers' reading of a config.json: its defaults filled in, and older spellings translated."""
    from transformers import AutoConfig

    _choose("model_type", settings.get("model_type"), list(FAMILIES))
    for name, feature in UNSUPPORTED.items():
        if settings.get(name):
            raise _refusal(name, settings[name], f" ({feature})")
    for name, ours in SIZES.items():  # transformers builds lists of these sizes as it reads them.
        size = settings.get(name)
        if isinstance(size, int | float) and not 1 <= size <= SIZE_LIMITS[ours]:
            raise ModelError(f"config.json sets {name} = {size}; it must be from 1 to {SIZE_LIMITS[ours]:,}")
    try:
        return AutoConfig.for_model(**{k: v for k, v in settings.items() if not WITHHELD.fullmatch(k)})
    except Exception as error:  # Its validators raise many kinds.
        raise ModelError(f"config.json is not valid: {' '.join(str(error).split())}") from None


def convert_config(theirs: "PreTrainedConfig") -> ModelConfig:
    _refuse_other_attention(theirs)
    try:
        return _gpt2(theirs) if theirs.model_type == "gpt2" else _llama(theirs)
    except ValidationError as error:
        raise ModelError(f"config.json is not valid: {describe(error)}") from None


def _gpt2(theirs: "PreTrainedConfig") -> ModelConfig:
    return ModelConfig(
        vocab_size=theirs.vocab_size,
        context=theirs.n_positions,
        width=theirs.n_embd,
        layers=theirs.n_layer,
        heads=theirs.n_head,
        kv_heads=theirs.n_head,
        head_size=theirs.n_embd // theirs.n_head,
        mlp_width=theirs.n_inner or 4 * theirs.n_embd,
        norm_eps=theirs.layer_norm_epsilon,
        activation=ACTIVATIONS[_choose("activation_function", theirs.activation_function, list(ACTIVATIONS))],
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        norm_bias=True,
        tied=theirs.tie_word_embeddings,
        attention_scale=None if theirs.scale_attn_weights else 1.0,
    )


def _llama(theirs: "PreTrainedConfig") -> ModelConfig:
    """Qwen2 is Llama with biases on Q, K and V, and Qwen3 is Llama with QK norm."""
    family = theirs.model_type
    head_size = getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads
    attention_bias = family != "qwen2" and theirs.attention_bias
    return ModelConfig(
        vocab_size=theirs.vocab_size,
        context=theirs.max_position_embeddings,
        width=theirs.hidden_size,
        layers=theirs.num_hidden_layers,
        heads=theirs.num_attention_heads,
        kv_heads=theirs.num_key_value_heads,
        head_size=head_size,
        mlp_width=theirs.intermediate_size,
        norm="rmsnorm",
        norm_eps=theirs.rms_norm_eps,
        qk_norm=family == "qwen3",
        positions="rotary",
        rotary_base=theirs.rope_parameters["rope_theta"],
        rotary_stretch=_rotary_stretch(theirs, head_size),
        activation=ACTIVATIONS[_choose("hidden_act", theirs.hidden_act, list(ACTIVATIONS))],
        gated=True,
        qkv_bias=family == "qwen2" or attention_bias,
        attention_out_bias=attention_bias,
        mlp_bias=family == "llama" and theirs.mlp_bias,
        tied=theirs.tie_word_embeddings,
    )


def _rotary_stretch(theirs: "PreTrainedConfig", head_size: int) -> tuple[float, ...] | None:
    """Each frequency's divisor, read off the frequencies that transformers computes."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = theirs.rope_parameters
    for share in (rope.get("partial_rotary_factor"), getattr(theirs, "partial_rotary_factor", None)):
        _choose("partial_rotary_factor", share or 1.0, [1.0])
    kind = _choose("rope_scaling.rope_type", rope["rope_type"], ROPE_TYPES)
    if kind in ("default", "dynamic"):
        return None
    frequencies: torch.Tensor = ROPE_INIT_FUNCTIONS[kind](theirs)[0]
    return tuple((rotary_frequencies(rope["rope_theta"], head_size).double() / frequencies).float().tolist())


def _refuse_other_attention(theirs: "PreTrainedConfig") -> None:
    """Every token must attend to all before it. A window as long as the context hides none of them."""
    if getattr(theirs, "is_causal", None) is False:
        raise _refusal("is_causal", False)
    window, layer_types = getattr(theirs, "sliding_window", None), getattr(theirs, "layer_types", None)
    kinds = set(layer_types or ["sliding_attention" if window else "full_attention"])
    if "sliding_attention" in kinds and window:
        if 0 < window < theirs.max_position_embeddings:
            switch = " (use_sliding_window is on)" if getattr(theirs, "use_sliding_window", False) else ""
            raise _refusal("sliding_window", window, switch)
        kinds.remove("sliding_attention")
    if kinds - {"full_attention"}:
        raise _refusal("layer_types", layer_types)


def _choose(name: str, value: Any, choices: list[Any]) -> Any:
    if value not in choices:
        raise _refusal(name, value, f" (supported: {', '.join(map(str, choices))})")
    return value


def _refusal(name: str, value: Any, hint: str = "") -> ModelError:
    return ModelError(f"config.json sets {name} = {value!r:.80}, which gptserve does not implement{hint}")
