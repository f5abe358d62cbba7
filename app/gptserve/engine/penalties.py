"""Penalties and logit bias, as one sparse table of adjustments that any backend can apply."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import ADJUSTMENT
from gptserve.engine.options import GenerationOptions


class Penalties:
    """The repetition penalty counts the prompt, cropped or not. The other two count only the answer."""

    def __init__(self, options: GenerationOptions, prompt: Sequence[int]) -> None:
        self._options = options
        self._counts: dict[int, int] = {}
        self.active = bool(
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        seen = set(prompt) if options.repetition_penalty != 1 else set()
        rows = [
            (token, options.repetition_penalty if token in seen else 1.0, options.logit_bias.get(token, 0.0))
            for token in seen | options.logit_bias.keys()
        ]
        self._table = np.array(rows, ADJUSTMENT)
        self._rows = {row[0]: index for index, row in enumerate(rows)}
        self.adjustments: NDArray[np.void] | None = self._table if rows else None

    def copy(self) -> "Penalties":
        if not self.active:  # then it never changes
            return self
        twin = copy.copy(self)
        twin._counts, twin._rows, twin._table = self._counts.copy(), self._rows.copy(), self._table.copy()
        twin.adjustments = twin._table[: len(twin._rows)]
        return twin

    def count(self, token: int) -> None:
        """Take a newly generated token into account."""
        if not self.active:
            return
        options, row = self._options, self._rows.setdefault(token, len(self._rows))
        if row == len(self._table):
            self._table = np.resize(self._table, 2 * row + 32)
        self._counts[token] = self._counts.get(token, 0) + 1
        cost = options.presence_penalty + options.frequency_penalty * self._counts[token]
        self._table[row] = (token, options.repetition_penalty, options.logit_bias.get(token, 0.0) - cost)
        self.adjustments = self._table[: len(self._rows)]
