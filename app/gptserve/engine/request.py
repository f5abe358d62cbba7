"""One generation in progress: what to ask of the backend, and what to do with each token."""

import secrets

from gptserve.backends.noise import noise_key
from gptserve.backends.runner import Chunk, Draw, Pick
from gptserve.engine.mailbox import Mailbox
from gptserve.engine.options import GenerationOptions
from gptserve.engine.penalties import Penalties
from gptserve.engine.results import Alternative, Completion, Delta, FinishReason, TokenLogprob, Usage
from gptserve.engine.scheduler import Sequence
from gptserve.engine.text import TextStream
from gptserve_model.model import ModelInfo

SHARPEST = 1e30  # 1 / temperature is kept well inside float32


class Request(Sequence):
    """Made by `admission.prepare`. Once it is submitted, other threads touch only the mailbox."""

    def __init__(self, model: ModelInfo, prompt: list[int], options: GenerationOptions, limit: int) -> None:
        super().__init__(prompt[-model.config.context :], model.config.context)
        self.mailbox = Mailbox()
        self.generated = 0
        self._model, self._options = model, options
        self._prompt_tokens, self._limit = len(prompt), limit
        self._seed = secrets.randbits(53) if options.seed is None else options.seed  # exact in JavaScript
        self._eos_ids = () if options.ignore_eos else model.defaults.eos_ids
        self._text = TextStream(model.tokenizer, prompt, options.stop)
        self._penalties = Penalties(options, prompt)
        sharpness = min(max(1 / options.temperature, 1 / SHARPEST), SHARPEST) if options.temperature else 0.0
        top_k = options.top_k if options.top_k < model.config.vocab_size else 0
        self._filters = (sharpness, top_k, options.top_p, options.min_p)
        self._logprobs = -1 if options.logprobs is None else options.logprobs

    def next_chunk(self, count: int) -> Chunk:
        """The next `count` tokens, which now count as computed. They end in a draw if they close the gap."""
        position = self.tokens_computed
        start = self.window_start + position
        self.tokens_computed += count
        draws = []
        if start + count == len(self.tokens):
            key = noise_key(self._seed, self.generated)
            draws.append(Draw(*self._filters, key, self._logprobs, self._penalties.adjustments()))
        return Chunk(self.tokens[start : start + count], position, self.blocks, draws)

    def accept(self, pick: Pick) -> Delta:
        """Add a drawn token. Returns the output for the mailbox: a Completion if it was the last."""
        self.append(pick.token)
        self.generated += 1
        self._penalties.count(pick.token)
        eos = pick.token in self._eos_ids
        text = "" if eos else self._text.push(pick.token)
        delta = Delta(text, [pick.token], None if self._logprobs < 0 else [self._describe(pick)])
        if eos or self._text.stopped:
            return self._finish(delta, "stop")
        return self._finish(delta, "length") if self.generated == self._limit else delta

    def empty_answer(self) -> Completion | None:
        """The whole answer, if there is no token to generate."""
        if self._limit:
            return None
        return self._finish(Delta("", [], None if self._logprobs < 0 else []), "length")

    def _finish(self, last: Delta, reason: FinishReason) -> Completion:
        text = last.text + (self._text.flush() if self.generated else "")
        usage = Usage(self._prompt_tokens, self.generated, 0, max(0, self._prompt_tokens - self.context))
        reason = "stop" if self._text.stopped else reason
        return Completion(text, last.token_ids, last.logprobs, self._model.name, reason, self._seed, usage)

    def _describe(self, pick: Pick) -> TokenLogprob:
        label = self._model.tokenizer.label if self._model.tokenizer else lambda _: ""
        top = [Alternative(token, label(token), logprob) for token, logprob in pick.top]
        return TokenLogprob(pick.token, label(pick.token), pick.logprob, top)
