"""Turns a request's options into a `SampleSpec` for each token: temperature, filters, penalties and masks.

The sampling itself is the backend's, so that logits never leave it.
"""

import copy
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import ADJUSTMENT, SampleSpec
from gptserve.backends.noise import COUNTERS, first_counter
from gptserve.engine.decoding.grammar.constraint import Constraint
from gptserve.engine.options import GenerationOptions, random_seed
from gptserve_model.info import ModelInfo

MAX_INVERSE_TEMPERATURE = 1e30  # It and its reciprocal are well inside float32, which the kernels use.
MASK_CHANGES_KEPT = 0.85  # So about the last seven tokens tell how often a grammar's mask changes.


def end_ids(model: ModelInfo, options: GenerationOptions) -> frozenset[int]:
    """The tokens that end an answer. A grammar needs the end of text, so it is not ignored then."""
    eos_ids = () if options.ignore_eos and not options.has_grammar else model.defaults.eos_ids
    return frozenset([*eos_ids, *options.stop_token_ids])


class Sampler:
    """One answer's sampling state. It has no random generator: each token's noise follows from its index."""

    def __init__(
        self,
        model: ModelInfo,
        prompt: list[int],
        options: GenerationOptions,
        choice: int,
        constraint: Constraint | None,
    ) -> None:
        self.seed = random_seed() if options.seed is None else options.seed
        self.end_ids = end_ids(model, options)
        self.constraint = constraint
        self.index = 0  # This is the index in the answer of the token that is sampled next.
        self.switched_at = 0  # This is the index from which the last `switch` applies.
        self._mask_change_rate = 1.0
        self._eos_ids, self._vocab_size = model.defaults.eos_ids, model.vocab_size
        self._first_counter, self._min_tokens = first_counter(self.seed, choice), options.min_tokens
        self._logprobs = -1 if options.logprobs is None else options.logprobs
        self._penalties = Penalties(options, prompt)

        size = model.vocab_size
        self._allowed = _bitmask(options.allowed_token_ids, size) if options.allowed_token_ids else None
        self._all_but_ends = ~_bitmask(self.end_ids, size) if options.min_tokens and self.end_ids else None
        top_k, top_p = options.top_k if 0 < options.top_k < size else 0, options.top_p
        if top_p == 0:  # The fewest tokens that can be kept is one.
            top_k, top_p = 1, 1.0
        # These are the first fields of a SampleSpec, in its order, which is the fastest way to make one.
        self._filters = (_inverse(options.temperature), top_k, top_p, options.min_p)
        self._strengths = (options.repetition_penalty, options.presence_penalty, options.frequency_penalty)
        # The first says whether a token may change the next one's mask, which only the host can compute. The
        # second says whether it may change anything of how the next is sampled, beyond its noise.
        self.masks_change = bool(constraint or self._min_tokens)
        self.is_stateful = self.masks_change or self._penalties.is_stateful

    def spec(self, ahead: int = 0) -> SampleSpec:
        """How to sample the next token, or, unless `is_stateful`, the one that is `ahead` tokens later."""
        counter = (self._first_counter + self.index + ahead) % COUNTERS
        allowed = self.constraint.allowed if self.constraint else self._allowed
        if self._all_but_ends is not None and self.index < self._min_tokens:
            going_on = self._all_but_ends if allowed is None else allowed & self._all_but_ends
            if going_on.any():  # A grammar may leave nothing but an end.
                allowed = going_on
        return SampleSpec(
            *self._filters, counter, self._logprobs, self._penalties.adjustments, allowed, *self._strengths
        )

    def steady_tokens(self, most: int) -> int:
        """How many tokens after the next, up to `most`, are expected to have the same mask as it."""
        if self.index < self._min_tokens:
            most = min(most, self._min_tokens - self.index - 1)
        if self.constraint and self._mask_change_rate * (most + 1) > 1:
            most = int(1 / self._mask_change_rate) - 1
        return most

    def scoring_spec(self, token: int) -> SampleSpec:
        """How to get the log-probability of a token of the prompt."""
        return SampleSpec(logprobs=self._logprobs, forced=token)

    def advance(self, token: int) -> None:
        self.index += 1
        if not self.is_stateful:
            return
        if self.index == self._min_tokens:
            self.masks_change = bool(self.constraint)
            self.is_stateful = self.masks_change or self._penalties.is_stateful
        if self._penalties.is_stateful:
            self._penalties.count(token)
        if self.constraint and token not in self.end_ids:
            self.constraint.advance(token)
            self._mask_change_rate *= MASK_CHANGES_KEPT
            self._mask_change_rate += (1 - MASK_CHANGES_KEPT) * self.constraint.mask_changed

    def switch(self, constraint: Constraint | None, may_end: bool = True) -> None:
        """Sample under another grammar, or under none. Tokens that were sampled ahead no longer count."""
        self.constraint, self.switched_at = constraint, self.index
        self.end_ids |= frozenset(self._eos_ids)  # A grammar needs the end of text.
        self._allowed = None if may_end else ~_bitmask(self.end_ids, self._vocab_size)
        self.masks_change = bool(constraint) or self.index < self._min_tokens
        self.is_stateful = self.masks_change or self._penalties.is_stateful

    def after_guess(self, token: int) -> "Sampler | None":
        """A copy that has taken this token, or None if the answer could not go on from it."""
        if token in self.end_ids or (self.constraint and not self.constraint.allows(token)):
            return None
        twin = copy.copy(self)
        twin._penalties = self._penalties.copy()
        twin.constraint = self.constraint and self.constraint.for_guess()
        twin.advance(token)
        return None if twin.constraint and (twin.constraint.complete or twin.constraint.stuck) else twin


class Penalties:
    """The three penalties and the logit bias, as one sparse table of adjustments that any backend can apply.

    The repetition penalty counts the prompt, cropped or not. The other two count only the answer.
    """

    def __init__(self, options: GenerationOptions, prompt: Sequence[int]) -> None:
        self.is_stateful = bool(
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        self._options = options
        self._counts: dict[int, int] = {}
        seen = set(prompt) if options.repetition_penalty != 1 else set()
        rows = [
            (
                token,
                options.repetition_penalty if token in seen else 1.0,
                options.logit_bias.get(token, 0.0),
                0,
            )
            for token in seen | options.logit_bias.keys()
        ]
        self._table = np.array(rows, ADJUSTMENT)
        self._row_of = {token: index for index, (token, *_) in enumerate(rows)}
        self.adjustments: NDArray[np.void] | None = self._table if rows else None

    def copy(self) -> "Penalties":
        if not self.is_stateful:
            return self
        twin = copy.copy(self)
        twin._counts, twin._row_of, twin._table = self._counts.copy(), self._row_of.copy(), self._table.copy()
        twin.adjustments = twin._table[: len(twin._row_of)]
        return twin

    def count(self, token: int) -> None:
        """Take a newly generated token into account."""
        options = self._options
        row = self._row_of.setdefault(token, len(self._row_of))
        if row == len(self._table):  # It doubles, so that a long answer is not copied at every token.
            self._table = np.resize(self._table, 2 * row + 32)
        self._counts[token] = self._counts.get(token, 0) + 1
        self._table[row] = (
            token,
            options.repetition_penalty,
            options.logit_bias.get(token, 0.0),
            self._counts[token],
        )
        self.adjustments = self._table[: len(self._row_of)]


def _inverse(temperature: float) -> float:
    """A temperature of 0 stays 0, which tells the backend to take the likeliest token."""
    if not temperature:
        return 0.0
    return min(max(1 / temperature, 1 / MAX_INVERSE_TEMPERATURE), MAX_INVERSE_TEMPERATURE)


def _bitmask(ids: Collection[int], size: int) -> NDArray[np.int32]:
    bits = np.zeros(size + -size % 32, bool)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
