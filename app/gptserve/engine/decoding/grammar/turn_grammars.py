"""The grammars of an assistant's turn: of its calls, and of an answer that may follow reasoning."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gptserve.engine.chat.rules import CallRules, TurnRules
from gptserve.engine.decoding.grammar.constraint import Grammar
from gptserve.engine.decoding.grammar.grammars import MAX_GRAMMAR_CHARACTERS, Grammars, source_of
from gptserve.engine.decoding.grammar.tool_schemas import arguments_schema
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import GenerationOptions
from gptserve_model.chat.formats import ARGUMENTS, NAME, SLOT_PATTERNS, SLOTS, CallFormat

MAX_TOOLS_CHARACTERS = 4 * MAX_GRAMMAR_CHARACTERS  # It was set by hand, as the limit on one schema was.
JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)


@dataclass(frozen=True)
class TurnGrammars:
    """The grammar for each place in a turn at which one can start. Where there is none, the text is free."""

    rules: TurnRules
    first: Grammar | None
    after_reasoning: Grammar | None
    calls: Grammar | None  # It starts at one of the `triggers`.
    triggers: tuple[str, ...]
    anchored: bool  # They count only at the start of the answer.
    marker_names: dict[int, str]  # These are the special tokens in the formats of reasoning and calls.


def turn_grammars(grammars: Grammars, rules: TurnRules, options: GenerationOptions) -> TurnGrammars:
    """Checked grammars, or an error that names the field or the tool at fault."""
    calls = rules.calls
    schemas = json.dumps(calls.schemas) if calls else ""
    if len(schemas) > MAX_TOOLS_CHARACTERS:
        raise InvalidRequestError("tools", f"their schemas are over {MAX_TOOLS_CHARACTERS} characters in all")
    shape = (
        rules.reasoning,
        rules.begins_in_reasoning,
        calls and (calls.format, calls.required, calls.parallel),
    )
    key = (options.cache_salt, shape, schemas, json.dumps(options.json_schema), options.regex)
    return grammars.cached(key, _Writer(grammars, rules, options).turn_grammars)


class _Writer:
    """Writes a turn's grammars in llguidance's dialect of Lark, with each schema as a grammar of its own."""

    def __init__(self, grammars: Grammars, rules: TurnRules, options: GenerationOptions) -> None:
        self._grammars, self._rules, self._options = grammars, rules, options

    def turn_grammars(self) -> TurnGrammars:
        rules, options, calls = self._rules, self._options, self._rules.calls
        required = bool(calls and calls.required)
        has_form = options.has_grammar and not required  # A turn that must be calls has no text to shape.
        if has_form:  # Alone, its errors name the right field.
            self._grammars.grammar(options.json_schema, options.regex, options.cache_salt)
        triggers = _triggers(calls, has_form) if calls else ()

        first = after_reasoning = None
        if has_form or required:
            # After a trigger, the grammar of calls takes over.
            answer = "calls" if required else " | ".join(["@answer", *map(self._trigger, triggers)])
            if rules.reasoning:
                after_reasoning = self._compile(f"{self._literal(rules.reasoning.gap)} ({answer})", required)
            if not rules.begins_in_reasoning:
                or_reasoning = f" | {self._literal(rules.reasoning.opening)}" if rules.reasoning else ""
                first = self._compile(answer + or_reasoning, required)
        on_trigger = None
        if calls and (not required or calls.one_at_a_time):
            on_trigger = first if required and not rules.reasoning else self._compile("calls", of_calls=True)
        anchored = bool(calls and (calls.format.anchored or has_form))
        return TurnGrammars(
            rules, first, after_reasoning, on_trigger, triggers, anchored, self._marker_names()
        )

    @cached_property
    def _arguments(self) -> list[dict[str, Any]]:
        """A grammar for each tool's arguments."""
        written: list[dict[str, Any]] = []
        for name, schema in self._rules.calls.schemas.items() if self._rules.calls else ():
            with _blaming(name):
                written.append(_named(f"arguments_{len(written)}", source_of(arguments_schema(schema), None)))
        return written

    def _compile(self, start: str, of_calls: bool) -> Grammar:
        """The grammar with this first rule, which refers either to the calls or to the answer."""
        calls, options = self._rules.calls, self._options
        if not (calls and of_calls):
            answer = _named("answer", source_of(options.json_schema, options.regex))
            param = "json_schema" if options.regex is None else "regex"
            return self._grammars.check(param, _joined([f"start: {start}"], [answer]))
        source = _joined([f"start: {start}", *self._call_rules(calls)], self._arguments)
        try:
            return self._grammars.check("tools", source)
        except InvalidRequestError:
            for name, grammar in zip(calls.schemas, self._arguments, strict=True):
                with _blaming(name):
                    self._grammars.check("json_schema", json.dumps({"grammars": [grammar]}))
            raise

    def _trigger(self, text: str) -> str:
        """The lexer is greedy, so a trigger that is bare JSON must have the same lexemes as a JSON answer."""
        pieces = JSON_LEXEME.findall(text) if text.startswith(("{", "[{")) else [text]
        return " ".join(map(self._literal, pieces))

    def _call_rules(self, calls: CallRules) -> list[str]:
        form = calls.format
        more = ""
        if calls.parallel and form.separator is not None and not calls.one_at_a_time:
            more = f"({self._pattern(form.separator)} call)*"
        rules = [
            f"calls: {self._opening(form)} call {more} {self._pattern(form.closing)}",
            "call: " + " | ".join(f"call_{index}" for index in range(len(calls.schemas))),
        ]
        for index, name in enumerate(calls.schemas):
            head, _, tail = form.call.replace(NAME, name).partition(ARGUMENTS)
            rules.append(f"call_{index}: {self._pattern(head)} @arguments_{index} {self._pattern(tail)}")
        return rules

    def _opening(self, form: CallFormat) -> str:
        """The white space on either side of the trigger may be left out, since the model chose it freely."""
        rest = form.opening.lstrip()
        before, rest = form.opening.removesuffix(rest), rest.removeprefix(form.trigger)
        after = rest.removesuffix(rest.lstrip())
        before, after = (f"{json.dumps(space)}?" if space else "" for space in (before, after))
        return f"{before} {self._literal(form.trigger)} {after} {self._pattern(rest.lstrip())}"

    def _pattern(self, text: str) -> str:
        pieces = SLOTS.split(text)
        return " ".join(
            f"/{SLOT_PATTERNS[one]}/" if one in SLOT_PATTERNS else self._literal(one) for one in pieces
        )

    def _literal(self, text: str) -> str:
        pieces = self._grammars.vocabulary.split_at_special(text)
        return " ".join(
            f"<[{one}]>" if isinstance(one, int) else json.dumps(one, ensure_ascii=False) for one in pieces
        )

    def _marker_names(self) -> dict[int, str]:
        reasoning, calls = self._rules.reasoning, self._rules.calls
        texts = [reasoning.opening, reasoning.closing] if reasoning else []
        if calls:
            texts += [
                calls.format.opening,
                calls.format.call,
                calls.format.separator or "",
                calls.format.closing,
            ]
        tokenizer = self._grammars.tokenizer
        names = {id_: tokenizer.label(id_) for id_ in tokenizer.special_ids}
        return {id_: name for id_, name in names.items() if any(name in text for text in texts)}


def _triggers(calls: CallRules, has_form: bool) -> tuple[str, ...]:
    """Where JSON may also be the answer, or nothing opens a call, it takes a tool's name to show a call."""
    form = calls.format
    if form.trigger and not (form.anchored and has_form):
        return (form.trigger,)
    start = form.opening.lstrip() + form.call
    return tuple(SLOTS.split(start.replace(NAME, name))[0].rstrip(" ") for name in calls.schemas)


def _joined(rules: list[str], inner: list[dict[str, Any]]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *inner]})


def _named(name: str, source: str) -> dict[str, Any]:
    grammar: dict[str, Any] = json.loads(source)["grammars"][0]
    return grammar | {"name": name}


@contextmanager
def _blaming(tool: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError("tools", f"the parameters of {tool}: {error.problem}") from None
