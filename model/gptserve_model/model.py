"""A model in memory: all that is needed to serve it, checked for consistency."""

import math
from dataclasses import dataclass

import torch

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import Weights, check_weights, with_derived


@dataclass(frozen=True)
class ModelInfo:
    """A model without its weights, which can be freed once a backend has its own copy."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults


@dataclass(frozen=True)
class Model:
    name: str
    config: ModelConfig
    weights: Weights
    tokenizer: Tokenizer | None  # None: prompts and answers are token ids
    defaults: GenerationDefaults

    def __post_init__(self) -> None:
        check_weights(self.config, self.weights)
        size = self.config.vocab_size
        if self.tokenizer and (top := max(self.tokenizer.ids)) >= size:
            raise ModelError(f"the tokenizer has ids up to {top}, but the embedding has only {size} rows")
        for id_ in (self.defaults.bos_id or 0, *self.defaults.eos_ids):
            if not 0 <= id_ < size:
                raise ModelError(f"BOS or EOS id {id_} is outside the vocabulary of {size}")

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self.name, self.config, self.tokenizer, self.defaults)

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values())

    def serving_weights(self) -> Weights:
        """Stored and derived tensors, with a head bias that rules out the ids that have no text."""
        weights = with_derived(self.config, self.weights)
        bias = weights.get("head.bias", torch.zeros(self.config.vocab_size)).clone()
        if self.tokenizer:
            bias[list(set(range(self.config.vocab_size)) - self.tokenizer.ids)] = -math.inf
        return weights | {"head.bias": bias}
