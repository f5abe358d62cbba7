"""Follows a turn through its reasoning, its text and its calls, and starts each grammar where it applies.

Reasoning and free text have no grammar, so they decode as fast as any answer: in runs, and with steps queued
ahead. Only the token that ends them has the sampler switch, and what was sampled beyond it is dropped.
"""

from collections.abc import Callable

from gptserve.engine.chat import parts
from gptserve.engine.chat.call_reader import CallReader
from gptserve.engine.decoding.grammar.constraint import Constraint, Grammar
from gptserve.engine.decoding.grammar.turn_grammars import TurnGrammars
from gptserve.engine.decoding.sampler import Sampler
from gptserve.engine.decoding.stop_strings import StopStrings
from gptserve.engine.decoding.text_stream import TextStream
from gptserve.engine.options import GenerationOptions

MAX_SPACE_BETWEEN_CALLS = 4  # Templates write two characters at most.

# A bound method would make a cycle, and a finished answer's grammars would wait for the garbage collector.
Stage = Callable[["TurnStream", str], str]


class TurnStream:
    """Stands in for an answer's `TextStream`. Its text has the marks of `parts`, and none of the model's.

    Each stage is a method that takes new text, and returns what can be released.
    """

    def __init__(
        self,
        grammars: TurnGrammars,
        options: GenerationOptions,
        sampler: Sampler,
        new_decoder: Callable[..., TextStream],
        stops: StopStrings,
    ) -> None:
        self.stopped = False
        self.reasoning_tokens = 0  # They are the answer's first, and include the markers.
        self.first_call_token: int | None = None
        rules = grammars.rules
        self._rules, self._grammars, self._sampler = rules, grammars, sampler
        self._new_decoder, self._stops, self._min_tokens = new_decoder, stops, options.min_tokens
        # A marker's special tokens are read by their names, and are hidden again if they turn out to be text.
        self._hidden_names = grammars.marker_names if options.skip_special_tokens else {}
        self._triggers = grammars.triggers
        self._passes_unchanged = not (self._hidden_names or options.stop)
        self._held, self._gap_left, self._has_begun = "", 0, False
        self._reader: CallReader | None = None
        # Compiling happens on the engine's thread only where it is known to be quick.
        later = filter(None, (grammars.after_reasoning, grammars.calls))
        self._prepared = {grammar: Constraint(grammar) for grammar in later if grammar.is_slow}

        self._stage: Stage = TurnStream._start if rules.reasoning else self._answer_stage()
        if rules.begins_in_reasoning:
            self._begin_reasoning()
        elif grammars.first:
            sampler.switch(self._constraint(grammars.first))
        self._decoder = new_decoder(verbatim=bool(sampler.constraint))

    @property
    def matched_stop(self) -> str | None:
        return self._stops.matched

    def push(self, token: int) -> str:
        """The text that this token releases."""
        text = self._decoder.push(token)
        if token in self._hidden_names:
            text += self._hidden_names[token]
        elif token in self._stops.stand_ins and self._stage != TurnStream._reasoning:
            text += self._stops.stand_ins[token]
        return self._stage(self, text)

    def flush(self) -> str:
        """What was held back, now that nothing follows it."""
        if self.stopped:
            return ""
        rest, self._held = self._held + self._decoder.flush(), ""
        if self._stage == TurnStream._reasoning:
            return self._reasoning_text(rest.rstrip())
        if self._reader and self._reader.has_whole_call:
            return ""
        if self._reader or (self._rules.calls and self._rules.calls.required):
            return parts.NAME  # With no name after it, this shows that a call was cut short.
        return self._answer_text(rest) + self._stops.flush()

    def _start(self, text: str) -> str:
        """Reasoning counts as such only at the start of a turn."""
        assert self._rules.reasoning
        opening = self._rules.reasoning.opening
        text, self._held = self._held + text, ""
        begun = text.lstrip()
        if begun.startswith(opening):
            self._begin_reasoning()
            return self._stage(self, begun[len(opening) :])
        if opening.startswith(begun):
            self._held = text
            return ""
        self._stage = self._answer_stage()
        return self._stage(self, text)

    def _begin_reasoning(self) -> None:
        self._stage = TurnStream._reasoning
        if self._grammars.after_reasoning:  # An answer of a certain form is due, so the turn cannot end here.
            self._sampler.switch(None, may_end=False)

    def _reasoning(self, text: str) -> str:
        assert self._rules.reasoning
        self.reasoning_tokens = self._sampler.index
        closing = self._rules.reasoning.closing
        thought, is_closed, rest = (self._held + text).partition(closing)
        if not is_closed:
            return self._reasoning_text(self._hold_back(thought, closing))
        self._held, self._stage = "", TurnStream._gap
        if grammar := self._grammars.after_reasoning:
            constraint = self._constraint(grammar)
            rest = rest if constraint.take(rest) else ""  # The marker's last token may have run on.
            self._switch(constraint)
            self._gap_left = len(self._rules.reasoning.gap)
        return self._reasoning_text(thought.rstrip()) + parts.TEXT + self._stage(self, rest)

    def _reasoning_text(self, text: str) -> str:
        text = self._visible(text)
        if self._has_begun or not text.strip():
            return text * self._has_begun
        self._has_begun = True
        return parts.REASONING + text.lstrip()

    def _gap(self, text: str) -> str:
        """The white space after reasoning is no part of the answer. A grammar has fixed its length."""
        if self._grammars.after_reasoning:
            text, self._gap_left = text[self._gap_left :], max(0, self._gap_left - len(text))
        else:
            text = text.lstrip()
        if not text:
            return ""
        self._stage = self._answer_stage()
        return self._stage(self, text)

    def _answer_stage(self) -> Stage:
        calls = self._rules.calls
        if not calls:
            return TurnStream._answer_text
        if calls.required:
            self._reader = CallReader(calls.format)
            return TurnStream._calls
        return TurnStream._text_or_calls if self._grammars.anchored else TurnStream._text_then_calls

    def _text_or_calls(self, text: str) -> str:
        """The start of the answer decides which of them it is."""
        text, self._held = self._held + text, ""
        begun = text.lstrip()
        if begun.startswith(self._triggers) and self._begin_calls(begun):
            return self._stage(self, begun)
        if any(trigger.startswith(begun) for trigger in self._triggers):
            self._held = text
            return ""
        self._stage = TurnStream._answer_text
        return self._stage(self, text)

    def _text_then_calls(self, text: str) -> str:
        (trigger,) = self._triggers
        if not (self._held or trigger[0] in text or text[-1:].isspace()):  # Most tokens go no further.
            return text if self._passes_unchanged else self._answer_text(text)
        text, self._held = self._held + text, ""
        start = text.find(trigger)
        if start < 0:
            return self._answer_text(self._hold_back(text, trigger))
        if not self._begin_calls(text[start:]):
            return self._answer_text(text[: start + 1]) + self._stage(self, text[start + 1 :])
        before = self._answer_text(text[:start].rstrip()) + self._stops.flush()
        return before if self.stopped else before + self._stage(self, text[start:])

    def _begin_calls(self, text: str) -> bool:
        """False if the trigger's last token has run on as no call does, so that it is only text."""
        assert self._rules.calls
        assert self._grammars.calls
        constraint = self._constraint(self._grammars.calls)
        if not constraint.take(text):
            return False
        self._switch(constraint)
        if not self._reader:
            self.first_call_token = self._sampler.index - 1
        self._reader, self._stage = CallReader(self._rules.calls.format), TurnStream._calls
        return True

    def _calls(self, text: str) -> str:
        calls, constraint = self._rules.calls, self._sampler.constraint
        assert self._reader
        if calls and calls.one_at_a_time and constraint and constraint.complete:
            constraint.rewind()
            self._sampler.switch(None)
            self._stage = TurnStream._after_call
        return self._reader.read(text)

    def _after_call(self, text: str) -> str:
        """Anything but another call ends the turn, since the model cannot know the results yet."""
        assert self._rules.calls
        trigger = self._rules.calls.format.trigger
        self._held += text
        begun = self._held.lstrip()
        if begun.startswith(trigger) and self._begin_calls(begun):
            self._held = ""
            return self._stage(self, begun)
        may_be_next = trigger.startswith(begun) and len(self._held) - len(begun) <= MAX_SPACE_BETWEEN_CALLS
        self.stopped = not (text and may_be_next)
        return ""

    def _answer_text(self, text: str) -> str:
        if self._hidden_names:
            text = self._visible(text)
        text = self._stops.release(text, self._sampler.index > self._min_tokens)
        self.stopped = self._stops.stopped
        return text

    def _hold_back(self, text: str, marker: str) -> str:
        """The text less any end of it that could become the marker, and less the white space before that."""
        start = text.find(marker[0], max(0, len(text) - len(marker)))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        safe = (text if start < 0 else text[:start]).rstrip()
        self._held = text[len(safe) :]
        return safe

    def _visible(self, text: str) -> str:
        for name in self._hidden_names.values():
            text = text.replace(name, "")
        return text

    def _constraint(self, grammar: Grammar) -> Constraint:
        if grammar not in self._prepared:
            self._prepared[grammar] = Constraint(grammar)
        return self._prepared[grammar]

    def _switch(self, constraint: Constraint) -> None:
        self._sampler.switch(constraint)
        self._decoder = self._new_decoder(verbatim=True)
