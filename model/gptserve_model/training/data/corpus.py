"""A corpus as memory-mapped token ids, split for training and validation."""

import logging
import unicodedata
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import TextError
from gptserve_model.info import ModelInfo
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from gptserve_model.training.data.given_tokenizer import given_tokenizer
from gptserve_model.training.data.sources import Sources, counted, open_sources
from gptserve_model.training.data.splitting import MAX_VALIDATION_TOKENS
from gptserve_model.training.data.texts import Texts
from gptserve_model.training.data.token_cache import Tokens, cached_tokens
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)

SAMPLE_PROMPT_TOKENS = 16  # Set by hand: a few words.
THINNED_RUNS = 64  # Set by hand: enough to cover a file, and few enough that their seams do not count.


class Corpus:
    """The tokens of a run's text, and the order in which it reads them."""

    def __init__(
        self,
        sources: Sources,
        settings: TrainSettings,
        base: ModelInfo | None = None,
        opened: Texts | None = None,
    ) -> None:
        """With `base`, that model's tokenizer is used. A caller that has `opened` the sources gives them."""
        given = given_tokenizer(settings, base)
        with nullcontext(opened) if opened else open_sources(sources, settings) as both:
            texts = replace(both, files=both.files[: len(sources.files)])
            validation = replace(both, files=both.files[len(sources.files) :])
            tokens = cached_tokens(sources.name, texts, validation, settings, given)
        self.name = sources.name
        self.tokenizer = tokens.tokenizer
        # A new model takes these.
        self.defaults = given.defaults if given else own_defaults(tokens.tokenizer)

        self.training_tokens = _training_tokens(tokens, sources, settings)
        self.training = tokens.ids[: self.training_tokens]
        held_out = _thinned(tokens.ids[self.training_tokens :])
        self.validation = torch.from_numpy(held_out.astype(np.int64))
        # It is of the tokens, so the files may be moved or saved again.
        self.digest = tokens.digest if settings.split == "last" else f"{tokens.digest}:{self.training_tokens}"
        self.sample_prompt: list[int] = (
            _encode_prompt(settings, self.tokenizer, given is None)
            if settings.sample_prompt
            else self.validation[:SAMPLE_PROMPT_TOKENS].tolist()
        )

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


def own_defaults(tokenizer: Tokenizer) -> GenerationDefaults:
    """How texts end under a tokenizer that the run has made."""
    return GenerationDefaults(eos_ids=tuple(tokenizer.encode(END_OF_TEXT)))


def _training_tokens(tokens: Tokens, sources: Sources, settings: TrainSettings) -> int:
    """How many tokens come before the held-out ones. The log says how those were chosen."""
    total, training, tally = len(tokens.ids), tokens.training_tokens, tokens.tally
    held_out = total - training
    if sources.validation_files:
        if held_out < 2:
            raise TextError(f"--validation-file {sources.validation_name} has too little text for a loss")
        if not training:
            cause = (
                f"all of it is also in {sources.validation_name}" if tally.dropped_bytes else "it is empty"
            )
            raise TextError(f"{sources.name} has no text to train on: {cause}")
        log.info("Validating on the %s tokens of %s.", f"{held_out:,}", sources.validation_name)
    elif held_out >= 2:
        log.info(
            "Holding out %s tokens, in %s from all through the text.",
            f"{held_out:,}", counted(tally.held_out_passages, "passage"),
        )  # fmt: skip
    else:
        if settings.split != "last":
            log.warning("The text has too few distinct passages to choose among, so its end is held out.")
        return max(int(total * (1 - settings.validation)), total - MAX_VALIDATION_TOKENS)
    if tally.dropped_bytes:
        log.info(
            "Left out of training, as copies of validation text: %s bytes in %s.",
            f"{tally.dropped_bytes:,}", counted(tally.dropped_documents, "document"),
        )  # fmt: skip
    return training


def _thinned(ids: NDArray[Any]) -> NDArray[Any]:
    """All of the held-out tokens, or else runs of them from all through a large validation file."""
    if len(ids) <= 2 * MAX_VALIDATION_TOKENS:
        return ids
    length = MAX_VALIDATION_TOKENS // THINNED_RUNS
    log.info("The loss is measured on %s of them, from all through.", f"{length * THINNED_RUNS:,}")
    starts = np.linspace(0, len(ids) - length, THINNED_RUNS, dtype=np.int64)
    return np.concatenate([ids[start : start + length] for start in starts])


def _encode_prompt(settings: TrainSettings, tokenizer: Tokenizer, is_own: bool) -> list[int]:
    prompt = settings.sample_prompt or ""
    if is_own and settings.tokenizer != "bpe":
        # It could be spelled in bytes, but those are tokens that the model never learns.
        for character in unicodedata.normalize("NFC", prompt.replace(END_OF_TEXT, "")):
            if tokenizer.id_of(character) is None:
                raise TextError(f"--sample-prompt has {character!r}, which is nowhere in the text")
    try:
        ids = tokenizer.encode(prompt)
    except TextError as error:
        raise TextError(f"--sample-prompt: {error}") from None
    if not ids:
        raise TextError(f"--sample-prompt {prompt!r} gives no tokens")
    return ids


@lru_cache(maxsize=2)
def _shuffled(tokens: int, context: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where each window of an epoch starts. A random offset moves their edges from one epoch to the next."""
    rng = np.random.default_rng([seed, epoch])
    count = max(1, tokens // context - 1)
    return rng.permutation(count) * context + rng.integers(tokens - count * context)
