"""One answer as it grows: its text, its log-probabilities, and when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gptserve.backends.interface import NO_TOKEN, SampledToken
from gptserve.engine.chat.rules import TurnRules
from gptserve.engine.chat.turn_stream import TurnStream
from gptserve.engine.decoding.grammar.constraint import Constraint
from gptserve.engine.decoding.grammar.turn_grammars import TurnGrammars
from gptserve.engine.decoding.sampler import Sampler
from gptserve.engine.decoding.stop_strings import StopStrings
from gptserve.engine.decoding.text_stream import TextStream
from gptserve.engine.errors import UnavailableError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.results import Alternative, Completion, Delta, FinishReason, Output, TokenLogprob, Usage
from gptserve_model.info import ModelInfo

LOWEST_LOGPROB = -9999.0  # This stands for an impossible token, since JSON has no infinity.


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and how its answer relates to them."""

    ids: list[int]
    scored: bool = False  # Each of its tokens gets its log-probability.
    new_turn: bool = False  # The answer is a text of its own, and does not continue the prompt's.
    field: str = "prompt"  # Errors about the prompt name this field of the request.
    turn: TurnRules | None = None  # The answer may have reasoning or calls.


class Answer:
    """Turns a request's sampled tokens into deltas, up to its `limit` or whatever stops it first."""

    def __init__(
        self,
        model: ModelInfo,
        prompt: Prompt,
        options: GenerationOptions,
        limit: int,
        choice: int = 0,
        constraint: Constraint | None = None,
        turn: TurnGrammars | None = None,
    ) -> None:
        self.limit = limit
        self.sampler = Sampler(model, prompt.ids, options, choice, constraint)
        self.prompt_tokens, self.scores_prompt = len(prompt.ids), prompt.scored
        self.prompt_logprobs: list[TokenLogprob] = []  # They are complete before the first delta is made.
        self.cached_tokens: int | None = None  # The scheduler sets this when it first admits the request.
        self._model, self._options = model, options
        self._text_before = [] if prompt.new_turn else prompt.ids[-model.context :]
        self._text = self._new_turn_stream(turn) if turn else self.new_text_stream(options.stop)
        if prompt.scored:  # Nothing predicts a prompt's first token.
            self.prompt_logprobs.append(TokenLogprob(prompt.ids[0], self._label(prompt.ids[0]), None, []))

    @property
    def length(self) -> int:
        """The number of tokens so far."""
        return self.sampler.index

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._text.matched_stop

    @property
    def reasoning_tokens(self) -> int:
        return self._text.reasoning_tokens if isinstance(self._text, TurnStream) else 0

    @property
    def text_tokens(self) -> slice:
        """Where the tokens are that come after any reasoning, and before any calls."""
        end = self._text.first_call_token if isinstance(self._text, TurnStream) else None
        return slice(self.reasoning_tokens, end)

    def new_text_stream(self, stops: Sequence[str] = ()) -> TextStream:
        """A stream that decodes this answer's tokens from the first on."""
        return TextStream(
            self._model.tokenizer,
            self._text_before,
            stops,
            verbatim=self.sampler.constraint is not None,
            keep_stop=self._options.include_stop_str_in_output,
            keep_special=not self._options.skip_special_tokens,
            min_tokens=self._options.min_tokens,
        )

    def _new_turn_stream(self, grammars: TurnGrammars) -> TurnStream:
        options, tokenizer = self._options, self._model.tokenizer
        keep_stop, keep_special = options.include_stop_str_in_output, not options.skip_special_tokens
        stops = StopStrings(tokenizer, options.stop, keep_stop, keep_special)
        decoder = partial(TextStream, tokenizer, self._text_before, (), keep_special=keep_special)
        return TurnStream(grammars, options, self.sampler, decoder, stops)

    def without_computing(self) -> Completion | None:
        """The whole answer, if it needs no step at all."""
        return None if self.limit or self.scores_prompt else self._empty()

    def extend(
        self, scores: list[SampledToken], new_tokens: list[SampledToken], one_mask: bool = False
    ) -> Output | None:
        """Take more of the prompt's scores, and new tokens as far as the answer goes.

        If they were all sampled under `one_mask`, as in a run, they count only until the grammar's changes.
        """
        for one in scores + new_tokens:
            if one.token == NO_TOKEN:
                return UnavailableError(
                    one.problem or "the model's logits are not finite; a 16-bit --dtype may have overflowed"
                )
        if scores:
            self.prompt_logprobs += map(self._logprob_entry, scores)
        if not new_tokens:
            return None
        return self._append(new_tokens, one_mask) if self.limit else self._empty()

    def _append(self, new_tokens: list[SampledToken], one_mask: bool) -> Output:
        sampler, constraint = self.sampler, self.sampler.constraint
        delta = self._new_delta()
        for one in new_tokens:
            delta.token_ids.append(one.token)
            sampler.advance(one.token)
            if delta.logprobs is not None:
                delta.logprobs.append(self._logprob_entry(one))
            is_end = one.token in sampler.end_ids
            if not is_end or self._options.include_stop_str_in_output:
                delta.text += self._text.push(one.token)
            if switched := sampler.switched_at == sampler.index:
                constraint = sampler.constraint
            if is_end or self._text.stopped or (constraint and constraint.complete):
                return self._finish(delta, "stop")
            if switched or (one_mask and constraint and constraint.mask_changed):
                break  # The tokens after this one were sampled under other rules.
        if sampler.index == self.limit:
            return self._finish(delta, "length")
        return constraint.dead_end() if constraint and constraint.stuck else delta

    def _empty(self) -> Completion:
        constraint = self.sampler.constraint
        return self._finish(self._new_delta(), "stop" if constraint and constraint.complete else "length")

    def _new_delta(self) -> Delta:
        return Delta("", [], None if self._options.logprobs is None else [])

    def _finish(self, last: Delta, reason: FinishReason) -> Completion:
        text = last.text + (self._text.flush() if self.length else "")
        if self._text.stopped:  # The text that was held back may have completed a stop string.
            reason = "stop"
        cropped = max(0, self.prompt_tokens - self._model.context)
        usage = Usage(self.prompt_tokens, self.length, self.cached_tokens or 0, cropped)
        name, seed = self._model.name, self.sampler.seed
        return Completion(text, last.token_ids, last.logprobs, name, reason, seed, usage)

    def _logprob_entry(self, one: SampledToken) -> TokenLogprob:
        top = [Alternative(token, self._label(token), logprob) for token, logprob in one.top]
        return TokenLogprob(one.token, self._label(one.token), max(one.logprob, LOWEST_LOGPROB), top)

    def _label(self, token: int) -> str:
        return self._model.tokenizer.label(token) if self._model.tokenizer else ""
