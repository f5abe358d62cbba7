"""Makes a model with random weights, for a run that starts from scratch."""

import math
from typing import Any

import torch
from pydantic import ValidationError

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import GptserveError, describe
from gptserve_model.model import Model
from gptserve_model.training.initialization import initial_weights
from gptserve_model.training.limits import check_weights_fit
from gptserve_model.training.recipe import AnyCorpus, default_shape
from gptserve_model.training.settings import Arch, TrainSettings
from gptserve_model.weights import weight_shapes

_BIASES = dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias"], True)
ARCHITECTURES: dict[Arch, dict[str, Any]] = {
    "llama": {"norm": "rmsnorm", "positions": "rotary", "activation": "silu", "gated": True, "tied": True},
    "gpt2": {"activation": "gelu_tanh", "tied": True, **_BIASES},
    "sinusoidal": {"positions": "sinusoidal", "tied": True, "mlp_bias": True, "norm_bias": True},
    "learned": {"activation": "relu", "head_bias": True, **_BIASES},
}
SHAPE_FIELDS = ("arch", "layers", "heads", "kv_heads", "width", "mlp_width", "tokenizer", "vocab_size")


def new_model(
    name: str, settings: TrainSettings, corpus: AnyCorpus, device: torch.device, defaults: GenerationDefaults
) -> Model:
    """A model with random weights, of the sizes that were given or else the default ones."""
    arch = settings.arch or "llama"
    layers, width, context, _ = default_shape(settings, corpus, device.type)
    width = settings.width or width
    heads = settings.heads or _default_heads(width, settings.kv_heads or 1)
    context = settings.context or max(2, min(context, corpus.training_tokens // 4))
    corpus.check_size(context)
    if width % heads:
        raise GptserveError(f"--width {width} is not a multiple of --heads {heads}")
    if heads % (settings.kv_heads or 1):
        raise GptserveError(f"--heads {heads} is not a multiple of --kv-heads {settings.kv_heads}")
    try:
        config = ModelConfig(
            vocab_size=max(corpus.tokenizer.ids) + 1,
            context=context,
            width=width,
            layers=settings.layers or layers,
            heads=heads,
            kv_heads=settings.kv_heads or heads,
            head_size=width // heads,
            mlp_width=settings.mlp_width or width * (3 if ARCHITECTURES[arch].get("gated") else 4),
            # Unscaled, small embeddings would drown in sinusoids of amplitude 1.
            embedding_scale=width**0.5 if arch == "sinusoidal" else 1.0,
            **ARCHITECTURES[arch],
        )
    except ValidationError as error:
        raise GptserveError(f"{describe(error)}; see --width, --heads, --layers and --context") from None
    shapes = weight_shapes(config)
    check_weights_fit(sum(map(math.prod, shapes.values())), device)

    return Model(name, config, initial_weights(config, settings.seed), corpus.tokenizer, defaults)


def _default_heads(width: int, kv_heads: int) -> int:
    """At least four heads, or heads of about 64, which have an even size and share the KV heads evenly."""
    most = max(4, width // 64, kv_heads) // kv_heads * kv_heads
    heads = next((count for count in range(most, 0, -kv_heads) if width % (2 * count) == 0), kv_heads)
    if width % heads:
        raise GptserveError(f"--width {width} is not a multiple of --kv-heads {kv_heads}")
    return heads
