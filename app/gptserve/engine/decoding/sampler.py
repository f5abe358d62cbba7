"""All that decides how a request's next token is drawn: filters, noise, penalties and grammar."""

import copy
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import Draw
from gptserve.backends.noise import noise_keys
from gptserve.engine.decoding.grammar.constraint import Constraint
from gptserve.engine.options import GenerationOptions, random_seed
from gptserve.engine.penalties import Penalties
from gptserve_model.model import ModelInfo

SHARPEST = 1e30  # 1 / temperature is kept well inside float32


def end_ids(model: ModelInfo, options: GenerationOptions) -> frozenset[int]:
    """The tokens that end an answer. A grammar needs the end of text, so it is not ignored then."""
    constrained = options.json_schema is not None or options.regex is not None
    eos_ids = () if options.ignore_eos and not constrained else model.defaults.eos_ids
    return frozenset([*eos_ids, *options.stop_token_ids])


def _bitmask(ids: Collection[int], size: int) -> NDArray[np.int32]:
    bits = np.zeros(size + -size % 32, bool)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class Sampler:
    def __init__(
        self,
        model: ModelInfo,
        prompt: list[int],
        options: GenerationOptions,
        choice: int,
        constraint: Constraint | None,
    ) -> None:
        self.seed = random_seed() if options.seed is None else options.seed
        self.logprobs = -1 if options.logprobs is None else options.logprobs
        self.end_ids = end_ids(model, options)
        self.constraint = constraint
        self.drawn = 0
        self._choice, self._penalties = choice, Penalties(options, prompt)
        self._min_tokens, size = options.min_tokens, model.config.vocab_size
        self._allowed = _bitmask(options.allowed_token_ids, size) if options.allowed_token_ids else None
        self._not_ends = ~_bitmask(self.end_ids, size) if options.min_tokens and self.end_ids else None
        sharpness = min(max(1 / options.temperature, 1 / SHARPEST), SHARPEST) if options.temperature else 0.0
        top_k, top_p = options.top_k if 0 < options.top_k < size else 0, options.top_p
        if top_p == 0:  # The fewest tokens that can be kept is one.
            top_k, top_p = 1, 1.0
        self._filters = (sharpness, top_k, top_p, options.min_p)

    @property
    def steered(self) -> bool:
        """Whether a token may change how the next is drawn."""
        return bool(self.constraint or self._penalties.active or self.drawn < self._min_tokens)

    def draw(self) -> Draw:
        (key,) = noise_keys(self.seed, range(self.drawn, self.drawn + 1), self._choice)
        allowed = self.constraint.allowed if self.constraint else self._allowed
        if self._not_ends is not None and self.drawn < self._min_tokens:
            going_on = self._not_ends if allowed is None else allowed & self._not_ends
            allowed = going_on if going_on.any() else allowed  # A grammar may leave nothing but an end.
        return Draw(*self._filters, key, self.logprobs, self._penalties.adjustments, allowed)

    def run(self, length: int) -> list[int]:
        """The noise keys of this many tokens after the next. Unless `steered`, their draws are alike."""
        return noise_keys(self.seed, range(self.drawn + 1, self.drawn + 1 + length), self._choice)

    def advance(self, token: int) -> None:
        self.drawn += 1
        self._penalties.count(token)
        if self.constraint and token not in self.end_ids:
            self.constraint.advance(token)

    def after(self, token: int) -> "Sampler | None":
        """A sampler for the token after this guess; or None, if the answer could not go on from it."""
        if token in self.end_ids or (self.constraint and not self.constraint.allows(token)):
            return None
        twin = copy.copy(self)
        twin._penalties = self._penalties.copy()
        twin.constraint = self.constraint and self.constraint.for_guess()
        twin.advance(token)
        return None if twin.constraint and (twin.constraint.complete or twin.constraint.stuck) else twin
