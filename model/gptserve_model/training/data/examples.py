"""Token sequences of which only some tokens are learnt."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    """A sequence that begins at position 0. Nothing comes before its first token, so that has no loss."""

    ids: NDArray[np.integer]
    has_loss: NDArray[np.bool_]  # For each token, this says whether the model is taught to predict it.
