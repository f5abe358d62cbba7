"""One generation in progress: what to ask of the backend, and what to do with each token."""

from gptserve.backends.noise import noise_key
from gptserve.backends.runner import NO_TOKEN, Chunk, Draw, Pick
from gptserve.engine.constraint import Constraint
from gptserve.engine.errors import UnavailableError
from gptserve.engine.mailbox import Mailbox
from gptserve.engine.options import GenerationOptions, random_seed
from gptserve.engine.penalties import Penalties
from gptserve.engine.results import Alternative, Completion, Delta, FinishReason, TokenLogprob, Usage
from gptserve.engine.scheduler import Sequence
from gptserve.engine.text import TextStream
from gptserve_model.errors import GptserveError
from gptserve_model.model import ModelInfo

SHARPEST = 1e30  # 1 / temperature is kept well inside float32
LOWEST_LOGPROB = -9999.0  # stands for an impossible token, since JSON has no infinity


class Request(Sequence):
    """Made by `Admission`. Once it is submitted, other threads touch only the mailbox."""

    def __init__(
        self,
        model: ModelInfo,
        prompt: list[int],
        options: GenerationOptions,
        limit: int,
        choice: int = 0,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(prompt[-model.config.context :], model.config.context)
        self.mailbox = Mailbox()
        self.generated = 0
        self.prompt_logprobs: list[TokenLogprob] = []  # whole before the first delta is sent
        self._model, self._choice, self._constraint = model, choice, constraint
        self._prompt_tokens, self._limit = len(prompt), limit
        self._seed = random_seed() if options.seed is None else options.seed
        self._eos_ids = () if options.ignore_eos and not constraint else model.defaults.eos_ids
        self._text = TextStream(model.tokenizer, prompt, options.stop)
        self._penalties = Penalties(options, prompt)
        sharpness = min(max(1 / options.temperature, 1 / SHARPEST), SHARPEST) if options.temperature else 0.0
        top_k = options.top_k if options.top_k < model.config.vocab_size else 0
        self._filters = (sharpness, top_k, options.top_p, options.min_p)
        self._logprobs = -1 if options.logprobs is None else options.logprobs

    def score_prompt(self) -> None:
        self.first_draw = 0
        self.prompt_logprobs.append(TokenLogprob(self.tokens[0], self._label(self.tokens[0]), None, []))

    def next_chunk(self, count: int) -> Chunk:
        """The next `count` tokens, which now count as computed. They end in a draw if they close the gap."""
        position, last = self.tokens_computed, len(self.tokens) - 1
        start = self.window_start + position
        self.tokens_computed += count
        draws = []
        while self.first_draw < min(start + count, last):
            self.first_draw += 1
            draws.append(Draw(0.0, 0, 1.0, 0.0, 0, self._logprobs, None, forced=self.tokens[self.first_draw]))
        if start + count > last:
            key, allowed = noise_key(self._seed, self.generated, self._choice), None
            if self._constraint:
                allowed = self._constraint.allowed
            draws.append(Draw(*self._filters, key, self._logprobs, self._penalties.adjustments(), allowed))
        return Chunk(self.tokens[start : start + count], position, self.blocks, draws)

    def accept(self, picks: list[Pick]) -> Delta | GptserveError | None:
        """Take the last chunk's picks. Returns any output: at the end, a Completion or an error."""
        if any(pick.token == NO_TOKEN for pick in picks):
            return UnavailableError("the model's logits are not finite; a 16-bit --dtype may have overflowed")
        pick = None if self.gap else picks.pop()
        self.prompt_logprobs += map(self._describe, picks)
        return pick and (self._add(pick) if self._limit else self._nothing())

    def empty_answer(self) -> Completion | None:
        """The whole answer, if there is nothing to compute."""
        return None if self._limit or self.prompt_logprobs else self._nothing()

    def _nothing(self) -> Completion:
        reason: FinishReason = "stop" if self._constraint and self._constraint.complete else "length"
        return self._finish(Delta("", [], None if self._logprobs < 0 else []), reason)

    def _add(self, pick: Pick) -> Delta | GptserveError:
        self.append(pick.token)
        self.generated += 1
        self._penalties.count(pick.token)
        eos, constraint = pick.token in self._eos_ids, self._constraint
        text = "" if eos else self._text.push(pick.token)
        delta = Delta(text, [pick.token], None if self._logprobs < 0 else [self._describe(pick)])
        if constraint and not eos:
            constraint.advance(pick.token)
        if eos or self._text.stopped or (constraint and constraint.complete):
            return self._finish(delta, "stop")
        if self.generated == self._limit:
            return self._finish(delta, "length")
        return constraint.dead_end() if constraint and constraint.stuck else delta

    def _finish(self, last: Delta, reason: FinishReason) -> Completion:
        text = last.text + (self._text.flush() if self.generated else "")
        usage = Usage(self._prompt_tokens, self.generated, 0, max(0, self._prompt_tokens - self.context))
        reason = "stop" if self._text.stopped else reason
        return Completion(text, last.token_ids, last.logprobs, self._model.name, reason, self._seed, usage)

    def _describe(self, pick: Pick) -> TokenLogprob:
        top = [Alternative(token, self._label(token), logprob) for token, logprob in pick.top]
        return TokenLogprob(pick.token, self._label(pick.token), max(pick.logprob, LOWEST_LOGPROB), top)

    def _label(self, token: int) -> str:
        return self._model.tokenizer.label(token) if self._model.tokenizer else ""
