"""All that decides how a request's next token is drawn: filters, noise, penalties and grammar."""

import copy

from gptserve.backends.noise import noise_keys
from gptserve.backends.runner import Draw
from gptserve.engine.constraint import Constraint
from gptserve.engine.options import GenerationOptions, random_seed
from gptserve.engine.penalties import Penalties
from gptserve_model.model import ModelInfo

SHARPEST = 1e30  # 1 / temperature is kept well inside float32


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
        self.eos_ids = () if options.ignore_eos and not constraint else model.defaults.eos_ids
        self.constraint = constraint
        self.drawn = 0
        self._choice, self._penalties = choice, Penalties(options, prompt)
        self.steered = bool(constraint or self._penalties.active)  # each token changes how the next is drawn
        sharpness = min(max(1 / options.temperature, 1 / SHARPEST), SHARPEST) if options.temperature else 0.0
        top_k = options.top_k if options.top_k < model.config.vocab_size else 0
        self._filters = (sharpness, top_k, options.top_p, options.min_p)

    def draw(self) -> Draw:
        (key,) = noise_keys(self.seed, range(self.drawn, self.drawn + 1), self._choice)
        allowed = self.constraint.allowed if self.constraint else None
        return Draw(*self._filters, key, self.logprobs, self._penalties.adjustments, allowed)

    def run(self, length: int) -> list[int]:
        """The noise keys of this many tokens after the next. Unless `steered`, their draws are alike."""
        return noise_keys(self.seed, range(self.drawn + 1, self.drawn + 1 + length), self._choice)

    def advance(self, token: int) -> None:
        self.drawn += 1
        if not self.steered:
            return
        self._penalties.count(token)
        if self.constraint and token not in self.eos_ids:
            self.constraint.advance(token)

    def after(self, token: int) -> "Sampler | None":
        """A sampler for the token after this guess; or None, if the answer could not go on from it."""
        if token in self.eos_ids or (self.constraint and not self.constraint.allows(token)):
            return None
        twin = copy.copy(self)
        twin._penalties = self._penalties.copy()
        twin.constraint = self.constraint and self.constraint.for_guess()
        twin.advance(token)
        return None if twin.constraint and (twin.constraint.complete or twin.constraint.stuck) else twin
