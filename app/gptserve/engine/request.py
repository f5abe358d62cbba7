"""One generation in progress: what to ask of the backend, and what to do with each token."""

from gptserve.backends.interface import NO_TOKEN, Chunk, Draw, Pick
from gptserve.engine.decoding.grammar.constraint import Constraint
from gptserve.engine.decoding.sampler import Sampler
from gptserve.engine.decoding.text_stream import TextStream
from gptserve.engine.errors import UnavailableError
from gptserve.engine.mailbox import Mailbox
from gptserve.engine.options import GenerationOptions
from gptserve.engine.results import Alternative, Completion, Delta, FinishReason, TokenLogprob, Usage
from gptserve.engine.scheduling.scheduler import Sequence
from gptserve_model.errors import GptserveError
from gptserve_model.model import ModelInfo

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
        new_turn: bool = False,
    ) -> None:
        """With `new_turn`, the answer is a text of its own, and does not continue the prompt's."""
        super().__init__(prompt[-model.config.context :], model.config.context, options.cache_salt)
        self.mailbox = Mailbox()
        self.sampler = Sampler(model, prompt, options, choice, constraint)
        self.prompt_tokens = len(prompt)
        self.prompt_logprobs: list[TokenLogprob] = []  # whole before the first delta is sent
        self.last_output = 0.0  # or when it was submitted
        self._model, self.limit = model, limit
        self._options, self._new_turn = options, new_turn
        self._text = self.new_text_stream(with_stops=True)
        self._looks_ahead = True

    @property
    def generated(self) -> int:
        return self.sampler.drawn

    @property
    def room_ahead(self) -> int:
        """For guesses or a run. There is none before the first token, which must not wait for them."""
        return self.limit - self.generated - 1 if self.generated and self._looks_ahead else 0

    def new_text_stream(self, with_stops: bool = False) -> TextStream:
        """For the answer's tokens. Only before the request is submitted."""
        options, constrained = self._options, bool(self.sampler.constraint)
        return TextStream(
            self._model.tokenizer,
            [] if self._new_turn else self.tokens,
            options.stop if with_stops else [],
            verbatim=constrained,
            keep_stop=options.include_stop_str_in_output,
            keep_special=not options.skip_special_tokens,
            min_tokens=options.min_tokens,
        )

    def score_prompt(self) -> None:
        self.first_draw = 0
        self.prompt_logprobs.append(TokenLogprob(self.tokens[0], self._label(self.tokens[0]), None, []))

    def next_chunk(self, count: int) -> Chunk:
        """The next `count` tokens, which now count as computed. They end in a draw if they close the gap."""
        position, last = self.tokens_computed, len(self.tokens) - 1
        start = self.window_start + position
        self.tokens_computed += count
        draws = []
        while self.first_draw < last and self.first_draw < start + count:
            self.first_draw += 1
            scored = self.tokens[self.first_draw]
            draws.append(Draw(0.0, 0, 1.0, 0.0, 0, self.sampler.logprobs, None, forced=scored))
        if start + count > last:
            draws.append(self.sampler.draw())
        return Chunk(self.tokens[start : start + count], position, self.blocks, draws)

    def accept(self, chunk: Chunk, picks: list[Pick]) -> Delta | GptserveError | None:
        """Take the picks for the last chunk, as it was run: guesses or a run may have been added to it.

        Returns any output: at the end, a Completion or an error.
        """
        tokens = [pick.token for pick in picks]
        ahead = tokens[:-1] if chunk.run else chunk.tokens[self.tokens_computed - chunk.position :]
        if NO_TOKEN in tokens:
            return self._overflowed(chunk, bool(ahead))
        if scored := len(picks) if self.gap else len(picks) - len(ahead) - 1:
            self.prompt_logprobs += map(self._describe, picks[:scored])
        if scored == len(picks):
            return None
        # A right guess is a token whose KV and whose own pick are there already.
        right = next((n for n, guess in enumerate(ahead) if guess != tokens[n]), len(ahead))
        return self._add(picks[scored : scored + right + 1]) if self.limit else self._nothing()

    def empty_answer(self) -> Completion | None:
        """The whole answer, if there is nothing to compute."""
        return None if self.limit or self.prompt_logprobs else self._nothing()

    def _overflowed(self, chunk: Chunk, looked_ahead: bool) -> Delta | GptserveError | None:
        if not looked_ahead:
            return UnavailableError("the model's logits are not finite; a 16-bit --dtype may have overflowed")
        # The fault may lie past the answer's end, or in a wrong guess, which spoils the rows beside it.
        self.tokens_computed = chunk.position
        self._looks_ahead = False
        return None

    def _nothing(self) -> Completion:
        constraint = self.sampler.constraint
        reason: FinishReason = "stop" if constraint and constraint.complete else "length"
        return self._finish(Delta("", [], None if self.sampler.logprobs < 0 else []), reason)

    def _add(self, picks: list[Pick]) -> Delta | GptserveError:
        """Add tokens, as far as the answer goes."""
        sampler, stream, constraint = self.sampler, self._text, self.sampler.constraint
        delta = Delta("", [], None if sampler.logprobs < 0 else [])
        stops = False
        for pick in picks:
            token = pick.token
            delta.token_ids.append(token)
            sampler.advance(token)
            if delta.logprobs is not None:
                delta.logprobs.append(self._describe(pick))
            ends = token in sampler.end_ids
            if not ends or self._options.include_stop_str_in_output:
                delta.text += stream.push(token)
            if stops := ends or stream.stopped or bool(constraint and constraint.complete):
                break
            if constraint and constraint.stuck:  # a guess may have got further, on its own lexer
                break
        self.extend(delta.token_ids)
        if stops or sampler.drawn == self.limit:
            return self._finish(delta, "stop" if stops else "length")
        return constraint.dead_end() if constraint and constraint.stuck else delta

    def _finish(self, last: Delta, reason: FinishReason) -> Completion:
        text = last.text + (self._text.flush() if self.generated else "")
        cropped = max(0, self.prompt_tokens - self.context)
        usage = Usage(self.prompt_tokens, self.generated, self.tokens_cached or 0, cropped)
        reason, seed = "stop" if self._text.stopped else reason, self.sampler.seed
        return Completion(text, last.token_ids, last.logprobs, self._model.name, reason, seed, usage)

    def _describe(self, pick: Pick) -> TokenLogprob:
        top = [Alternative(token, self._label(token), logprob) for token, logprob in pick.top]
        return TokenLogprob(pick.token, self._label(pick.token), max(pick.logprob, LOWEST_LOGPROB), top)

    def _label(self, token: int) -> str:
        return self._model.tokenizer.label(token) if self._model.tokenizer else ""
