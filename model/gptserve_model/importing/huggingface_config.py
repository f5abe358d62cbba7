"""A Hugging Face config.json as a ModelConfig. Each option is used, known to be harmless, or refused."""

import math
import re
from typing import Any

from pydantic import ValidationError

from gptserve_model.config import Activation, ModelConfig
from gptserve_model.errors import ModelError, describe
from gptserve_model.weights import rotary_frequencies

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

# Options that cannot change a language model's logits.
HARMLESS = re.compile(
    r"""
      _.* | architectures | name_or_path | .*_version | (torch_)?dtype | is_llama_config | unsloth_fixed
    | transformers\.js_config | .*_token_id | tokenizer_class | n_ctx | is_decoder | tie_encoder_decoder
    # training, and other heads
    | .*dropout | .*pdrop | initializer_range | gradient_checkpointing | pretraining_tp | loss_type
    | summary_.* | id2label | label2id | problem_type | task_specific_params
    # how transformers runs the model
    | use_cache | use_bfloat16 | return_dict | output_.* | reorder_and_upcast_attn | attn_implementation
    | do_sample | max_length | temperature | top_k | top_p | num_beams
    """,
    re.VERBOSE,
)


class Options:
    """The options that have not been used yet."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, default: Any = None) -> Any:
        return self._values.pop(name, default)

    def need(self, name: str) -> Any:
        if name not in self._values:
            raise ModelError(f"config.json lacks {self._prefix}{name}")
        return self.take(name)

    def choose(self, name: str, default: Any, choices: Any) -> Any:
        value = self.take(name, default)
        if value not in list(choices):
            raise self._refusal(name, value, f" (supported: {', '.join(map(str, choices))})")
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self._values.items():
            if value not in (False, {}, []) and not HARMLESS.fullmatch(name):
                raise self._refusal(name, value)

    def _refusal(self, name: str, value: Any, hint: str = "") -> ModelError:
        setting = f"{self._prefix}{name} = {value!r:.80}"
        return ModelError(f"config.json sets {setting}, which gptserve does not implement{hint}")


def read_config(values: dict[str, Any]) -> ModelConfig:
    options = Options(values)
    family = options.choose("model_type", None, ["gpt2", "llama", "qwen2", "qwen3"])
    try:
        config = _gpt2(options) if family == "gpt2" else _llama(options, family)
    except ValidationError as error:
        raise ModelError(f"config.json is not valid: {describe(error)}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"config.json holds a value of the wrong kind: {error}") from None
    options.refuse_the_rest()
    return config


def _gpt2(options: Options) -> ModelConfig:
    width, heads = options.need("n_embd"), options.need("n_head")
    return ModelConfig(
        vocab_size=options.need("vocab_size"),
        context=options.need("n_positions"),
        width=width,
        layers=options.need("n_layer"),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        mlp_width=options.take("n_inner", 4 * width),
        norm_eps=options.take("layer_norm_epsilon", 1e-5),
        activation=ACTIVATIONS[options.choose("activation_function", "gelu_new", ACTIVATIONS)],
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        norm_bias=True,
        tied=options.take("tie_word_embeddings", True),
        attention_scale=None if options.take("scale_attn_weights", True) else 1.0,
    )


def _llama(options: Options, family: str) -> ModelConfig:
    width, heads = options.need("hidden_size"), options.need("num_attention_heads")
    head_size = options.take("head_dim", 128 if family == "qwen3" else width // heads)
    attention_bias = family != "qwen2" and options.take("attention_bias", False)
    if family != "llama":  # these count only with use_sliding_window, which is left to be refused
        options.take("sliding_window")
        options.take("max_window_layers")
    layers = options.need("num_hidden_layers")
    options.choose("layer_types", ["full_attention"] * layers, [["full_attention"] * layers])
    base, stretch = _rotary(options, head_size)
    return ModelConfig(
        vocab_size=options.need("vocab_size"),
        context=options.need("max_position_embeddings"),
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=options.take("num_key_value_heads", heads),
        head_size=head_size,
        mlp_width=options.need("intermediate_size"),
        norm="rmsnorm",
        norm_eps=options.take("rms_norm_eps", 1e-6),
        qk_norm=family == "qwen3",
        positions="rotary",
        rotary_base=base,
        rotary_stretch=stretch,
        activation=ACTIVATIONS[options.choose("hidden_act", "silu", ACTIVATIONS)],
        gated=True,
        qkv_bias=family == "qwen2" or attention_bias,
        attention_out_bias=attention_bias,
        mlp_bias=family == "llama" and options.take("mlp_bias", False),
        tied=options.take("tie_word_embeddings", False),
    )


def _rotary(options: Options, head_size: int) -> tuple[float, tuple[float, ...] | None]:
    """The base, and each frequency's divisor. transformers 4 and 5 spell these differently."""
    newer, older = options.take("rope_parameters", {}), options.take("rope_scaling", {})
    rope = Options(older or newer, "rope_scaling." if older else "rope_parameters.")
    base = rope.take("rope_theta", options.take("rope_theta", newer.get("rope_theta", 10_000.0)))
    for scope in (options, rope):
        scope.choose("partial_rotary_factor", 1.0, [1.0])
    kind = rope.choose("rope_type", rope.take("type", "default"), ["default", "linear", "llama3"])
    stretch = None
    if kind == "linear":
        stretch = (rope.need("factor"),) * (head_size // 2)
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        factor, low, high = rope.need("factor"), rope.need("low_freq_factor"), rope.need("high_freq_factor")
        turns = rotary_frequencies(base, head_size) * rope.need("original_max_position_embeddings") / math.tau
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        stretch = tuple((kept + (1 - kept) / factor).reciprocal().tolist())
    rope.refuse_the_rest()
    return base, stretch
