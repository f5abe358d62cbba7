"""Makes a model with random weights, for a run that starts from scratch."""

import math
from typing import Any

import torch
from pydantic import ValidationError

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import GptserveError, describe
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.limits import check_weights_fit
from gptserve_model.training.recipe import default_shape
from gptserve_model.training.settings import Arch, TrainSettings
from gptserve_model.weights import weight_shapes

_BIASES = dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias"], True)
ARCHITECTURES: dict[Arch, dict[str, Any]] = {
    "llama": {"norm": "rmsnorm", "positions": "rotary", "activation": "silu", "gated": True, "tied": True},
    "gpt2": {"activation": "gelu_tanh", "tied": True, **_BIASES},
    "sinusoidal": {"positions": "sinusoidal", "tied": True, "mlp_bias": True, "norm_bias": True},
    "learned": {"activation": "relu", "head_bias": True, **_BIASES},
}
SHAPE_FIELDS = ("arch", "layers", "heads", "width", "tokenizer", "vocab_size")


def new_model(name: str, settings: TrainSettings, corpus: Corpus, device: torch.device) -> Model:
    """A model with random weights, of the sizes that were given or else the default ones."""
    arch = settings.arch or "llama"
    layers, width, context, _ = default_shape(corpus, device.type)
    width = settings.width or width
    heads = settings.heads or next(
        h for h in range(max(4, width // 64), 0, -1) if width % (2 * h) == 0 or h == 1
    )
    context = settings.context or max(2, min(context, corpus.training_tokens // 4))
    corpus.check_size(context)
    if width % heads:
        raise GptserveError(f"--width {width} is not a multiple of --heads {heads}")
    try:
        config = ModelConfig(
            vocab_size=max(corpus.tokenizer.ids) + 1,
            context=context,
            width=width,
            layers=settings.layers or layers,
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            mlp_width=width * (3 if ARCHITECTURES[arch].get("gated") else 4),
            # Unscaled, small embeddings would drown in sinusoids of amplitude 1.
            embedding_scale=width**0.5 if arch == "sinusoidal" else 1.0,
            **ARCHITECTURES[arch],
        )
    except ValidationError as error:
        raise GptserveError(f"{describe(error)}; see --width, --heads, --layers and --context") from None
    shapes = weight_shapes(config)
    check_weights_fit(sum(map(math.prod, shapes.values())), device)

    generator = torch.Generator().manual_seed(settings.seed)
    weights = {}
    for tensor, shape in shapes.items():
        if tensor.endswith((".bias", "_out.weight")):  # Every block then starts as the identity.
            weights[tensor] = torch.zeros(shape)
        elif tensor.endswith("norm.weight"):
            weights[tensor] = torch.ones(shape)
        else:
            weights[tensor] = torch.randn(shape, generator=generator) * shape[1] ** -0.5 / 2
    eos_ids = tuple(id_ for id_ in [corpus.tokenizer.id_of(END_OF_TEXT)] if id_ is not None)
    return Model(name, config, weights, corpus.tokenizer, GenerationDefaults(eos_ids=eos_ids))
