"""A corpus as memory-mapped token ids, split for training and validation."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo
from gptserve_model.training.data.sources import Sources
from gptserve_model.training.data.texts import open_texts
from gptserve_model.training.data.token_cache import cached_tokens
from gptserve_model.training.settings import TrainSettings

MAX_VALIDATION = 1 << 20  # tokens


class Corpus:
    """The tokens of a run's text, and the order in which it reads them."""

    def __init__(self, sources: Sources, settings: TrainSettings, base: ModelInfo | None = None) -> None:
        """With `base`, that model's tokenizer is used."""
        with open_texts(sources.files, settings.encoding, settings.text_field) as texts:
            tokens = cached_tokens(texts, settings, base)
        if tokens is None:
            raise TextError(f"{sources.name}: there is no text")
        self.name, self.tokenizer, ids = sources.name, tokens.tokenizer, tokens.ids
        self.digest = tokens.digest  # of the tokens, so the files may be moved or re-saved
        split = max(int(len(ids) * (1 - settings.validation)), len(ids) - MAX_VALIDATION)
        self._training, self.validation = ids[:split], torch.from_numpy(ids[split:].astype(np.int64))
        self.training_tokens = split

    def check_size(self, context: int) -> None:
        if self.training_tokens <= context or len(self.validation) < 2:
            total = self.training_tokens + len(self.validation)
            raise TextError(
                f"{self.name}: {total} tokens are too few for a context of {context}; "
                "add text or lower --context"
            )

    def windows(self, first: int, count: int, context: int, seed: int) -> Tensor:
        """[count, context + 1] tokens: the windows from `first` on, in an endless shuffled series.

        Each pass covers the text once. There is no state, so resuming needs none.
        """
        in_a_pass = max(1, self.training_tokens // context - 1)
        starts = [
            _shuffled(self.training_tokens, context, seed, index // in_a_pass)[index % in_a_pass]
            for index in range(first, first + count)
        ]
        return torch.from_numpy(self._training[np.add.outer(starts, np.arange(context + 1))].astype(np.int64))


@lru_cache(maxsize=2)
def _shuffled(tokens: int, context: int, seed: int, epoch: int) -> NDArray[np.int64]:
    rng, count = np.random.default_rng([seed, epoch]), max(1, tokens // context - 1)
    return rng.permutation(count) * context + rng.integers(tokens - count * context)
