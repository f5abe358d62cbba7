"""An embedding: its options, and the pooling of a prompt's final hidden states into one vector."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt

from gptserve.engine.decoding.answer import Answer, Prompt
from gptserve.engine.errors import UnavailableError
from gptserve.engine.options import GenerationOptions, Pooling, RequestOptions
from gptserve.engine.results import Output
from gptserve_model.info import ModelInfo

Vector = NDArray[np.float32]
NOTHING_SAMPLED = GenerationOptions(max_new_tokens=0, seed=0)


class EmbeddingOptions(RequestOptions):
    """How a text becomes a vector. Each field is an HTTP field and a Python argument."""

    pooling: Pooling = Field("last", description="The last token's hidden state, or the mean of all tokens'.")
    normalize: bool = Field(True, description="Scale the vector to length 1.")
    dimensions: StrictInt | None = Field(None, ge=1, description="Keep only this many leading features.")
    add_special_tokens: bool = Field(
        True, description="Add the tokens that the tokenizer puts around a text."
    )


class Embedding(Answer):
    """An answer with no tokens. Its `vector` is set before its `Completion` is made."""

    vector: Vector

    def __init__(self, model: ModelInfo, prompt: Prompt, options: EmbeddingOptions, width: int) -> None:
        super().__init__(model, prompt, NOTHING_SAMPLED, limit=0)
        self.first_wanted = 0 if options.pooling == "mean" else len(prompt.ids) - 1
        self._wanted = self._missing = len(prompt.ids) - self.first_wanted
        self._normalize, self._width = options.normalize, options.dimensions or width
        self._sum: NDArray[np.float64] | float = 0.0

    def without_computing(self) -> None:
        return None

    def pool(self, states: NDArray[np.float32]) -> Output | None:
        """Take the next of the wanted hidden states, as [tokens, features]."""
        if not np.isfinite(states).all():
            return UnavailableError("the model's hidden states are not finite; a 16-bit --dtype may overflow")
        # They are added one at a time, so that the sum does not depend on how the prompt was chunked.
        for state in states[:, : self._width].astype(np.float64):
            self._sum += state
        self._missing -= len(states)
        if self._missing:
            return None
        mean, self._sum = np.divide(self._sum, self._wanted), 0.0
        length = np.sqrt(np.square(mean).sum()) if self._normalize else 1.0
        self.vector = (mean / (length or 1.0)).astype(np.float32)
        return self._empty()
