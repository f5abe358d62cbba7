"""The weights that a new model starts from."""

import torch

from gptserve_model.config import ModelConfig
from gptserve_model.weights import Weights, rotary_frequencies, weight_shapes

# Both were tried on characters of English and of Python. Half or twice as much did about as well.
LOCAL_SCORE = 20.0  # This is a new head's score for the token that it looks at.
LOCAL_PAIRS = 4  # So many of a head's rotary pairs, the fastest, give it that score.
LOCAL_DISTANCES = 4


def initial_weights(config: ModelConfig, seed: int) -> Weights:
    """Random matrices, in blocks that each start as the identity."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in weight_shapes(config).items():
        if name.endswith((".bias", "_out.weight")):
            weights[name] = torch.zeros(shape)
        elif name.endswith("norm.weight"):
            weights[name] = torch.ones(shape)
        else:
            weights[name] = torch.randn(shape, generator=generator) * shape[1] ** -0.5 / 2
    if config.positions == "rotary":
        _look_at_recent_tokens(config, weights)
    return weights


def _look_at_recent_tokens(config: ModelConfig, weights: Weights) -> None:
    """Start each head looking at one of the last few tokens, which it would spend its first steps learning.

    Every embedding gets one direction in common. It serves queries and keys as a bias would, so that their
    product depends on the rotations alone, and is largest where the two rotations cancel.
    """
    common = torch.full((config.width,), config.width**-0.5)
    weights["embedding.weight"] += common / 2  # It is now as long as the random part.
    after_norm = (config.width / 2) ** 0.5  # A normalized embedding has this much of it.

    frequencies = rotary_frequencies(config.rotary_base, config.head_size)
    used = torch.arange(len(frequencies)) < LOCAL_PAIRS
    lengths = used * (LOCAL_SCORE / config.score_scale / used.sum()).sqrt()
    query_angles = -frequencies * (1 + torch.arange(config.heads)[:, None] % LOCAL_DISTANCES)
    angles = torch.cat([query_angles, torch.zeros(config.kv_heads, len(frequencies))])
    biases = torch.cat([lengths * angles.cos(), lengths * angles.sin()], dim=1).flatten()
    for layer in range(config.layers):
        weights[f"layers.{layer}.qkv.weight"][: len(biases)] += biases[:, None] * common / after_norm
