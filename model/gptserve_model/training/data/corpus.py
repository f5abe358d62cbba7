"""A corpus as memory-mapped token ids, split for training and validation."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.errors import TextError
from gptserve_model.info import ModelInfo
from gptserve_model.training.data.sources import Sources
from gptserve_model.training.data.splitting import MAX_VALIDATION_TOKENS
from gptserve_model.training.data.texts import open_texts
from gptserve_model.training.data.token_cache import cached_tokens
from gptserve_model.training.settings import TrainSettings

SAMPLE_PROMPT_TOKENS = 16  # Set by hand: a few words.


class Corpus:
    """The tokens of a run's text, and the order in which it reads them."""

    def __init__(self, sources: Sources, settings: TrainSettings, base: ModelInfo | None = None) -> None:
        """With `base`, that model's tokenizer is used."""
        with open_texts(sources.files, settings.encoding, settings.text_field) as texts:
            tokens = cached_tokens(texts, settings, base)
        if tokens is None:
            raise TextError(f"{sources.name}: there is no text")
        self.name = sources.name
        self.tokenizer = tokens.tokenizer
        self.digest = tokens.digest  # It is of the tokens, so the files may be moved or saved again.
        ids = tokens.ids
        split = max(int(len(ids) * (1 - settings.validation)), len(ids) - MAX_VALIDATION_TOKENS)
        self.training = ids[:split]
        self.validation = torch.from_numpy(ids[split:].astype(np.int64))
        self.training_tokens = split
        self.sample_prompt: list[int] = self.validation[:SAMPLE_PROMPT_TOKENS].tolist()

    def check_size(self, context: int) -> None:
        """Refuse a corpus that is too short for one training window and a validation loss."""
        if self.training_tokens <= context or len(self.validation) < 2:
            total = self.training_tokens + len(self.validation)
            raise TextError(
                f"{self.name}: {total} tokens are too few for a context of {context}; "
                "add text or lower --context"
            )

    def windows(self, first: int, count: int, context: int, seed: int) -> Tensor:
        """[count, context + 1] tokens: the windows from `first` on, in an endless shuffled series.

        Each epoch covers the text once. There is no state, so resuming needs none.
        """
        epoch_windows = max(1, self.training_tokens // context - 1)
        starts = [
            _shuffled(self.training_tokens, context, seed, index // epoch_windows)[index % epoch_windows]
            for index in range(first, first + count)
        ]
        return torch.from_numpy(self.training[np.add.outer(starts, np.arange(context + 1))].astype(np.int64))


@lru_cache(maxsize=2)
def _shuffled(tokens: int, context: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where each window of an epoch starts. A random offset moves their edges from one epoch to the next."""
    rng = np.random.default_rng([seed, epoch])
    count = max(1, tokens // context - 1)
    return rng.permutation(count) * context + rng.integers(tokens - count * context)
