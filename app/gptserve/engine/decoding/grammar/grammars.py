"""Checks a model's grammars, and remembers those that have passed."""

import json
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar, cast

from llguidance import LLMatcher, LLTokenizer

from gptserve.engine.decoding.grammar.constraint import SIMPLIFY, Constraint, Grammar
from gptserve.engine.decoding.grammar.regexes import translate
from gptserve.engine.decoding.grammar.schemas import grammar_from_schema
from gptserve.engine.decoding.grammar.vocabulary import SPECIAL, Vocabulary
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.info import ModelInfo
from gptserve_model.tokenizers.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 100_000
# Both were set by hand. The first is twice a default batch, and the second well under a small model's step.
CACHED_GRAMMARS = 64
SLOW_START_SECONDS = 0.005

Cached = TypeVar("Cached")


class Grammars:
    """A model's grammars. The first one indexes its vocabulary, which would be a third of a cached start."""

    def __init__(self, model: ModelInfo) -> None:
        self._model, self._indexing, self._caching = model, threading.Lock(), threading.Lock()
        self._indexed: tuple[Vocabulary, LLTokenizer] | None = None
        self._cache: OrderedDict[Hashable, object] = OrderedDict()

    @property
    def tokenizer(self) -> Tokenizer:
        assert self._model.tokenizer
        return self._model.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return self._index()[0]

    def grammar(self, schema: dict[str, Any] | None, regex: str | None, salt: str = "") -> Grammar:
        """The checked grammar of a schema or a regex. Releases the GIL for the slow part."""
        param = "json_schema" if regex is None else "regex"
        if not self._model.tokenizer:
            raise InvalidRequestError(param, "this model has no tokenizer, so its answers have no text")
        key = (salt, _as_text(schema, regex), param)
        return self.cached(key, lambda: self.check(param, source_of(schema, regex)))

    def cached(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        """What `make` gave for this key. A key has the cache's salt, so that no client can time another's."""
        with self._caching:
            if key in self._cache:
                self._cache.move_to_end(key)
                return cast(Cached, self._cache[key])
        made = make()
        with self._caching:
            self._cache[key] = made
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return made

    def check(self, param: str, source: str) -> Grammar:
        """The grammar, if it compiles and the vocabulary can begin to spell it."""
        grammar = Grammar(param, source, *self._index())
        started = time.thread_time()
        matcher = grammar.start()
        is_slow = time.thread_time() - started > SLOW_START_SECONDS
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise InvalidRequestError(param, _explain(param, problem))

        forced = matcher.deep_copy().compute_ff_bytes()[:MAX_GRAMMAR_CHARACTERS].partition(SPECIAL)[0]
        spelled = grammar.spell(grammar.vocabulary.tokenize(forced))
        if lacking := forced[len(spelled) :].decode(errors="replace"):
            raise InvalidRequestError(
                param, f"the model's vocabulary cannot spell the output: it has no token for {lacking[0]!a}"
            )
        constraint = Constraint(grammar, matcher)
        if constraint.stuck:
            raise constraint.dead_end()
        return replace(grammar, is_slow=is_slow)

    def _index(self) -> tuple[Vocabulary, LLTokenizer]:
        with self._indexing:
            if not self._indexed:
                vocabulary = Vocabulary(self.tokenizer, self._model.vocab_size, self._model.defaults.eos_ids)
                self._indexed = vocabulary, vocabulary.index()
            return self._indexed


def source_of(schema: dict[str, Any] | None, regex: str | None) -> str:
    """A schema or a regex in llguidance's form."""
    param = "json_schema" if regex is None else "regex"
    if len(_as_text(schema, regex)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequestError(param, f"it is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        if regex is None:
            return grammar_from_schema(schema or {})
        return LLMatcher.grammar_from_regex(translate(regex, "python"))
    except ValueError as error:
        raise InvalidRequestError(param, f"it is not valid: {str(error)[:300]}") from None
    except RecursionError:
        raise InvalidRequestError(param, "it is nested too deeply") from None


def _as_text(schema: dict[str, Any] | None, regex: str | None) -> str:
    try:
        return json.dumps(schema) if regex is None else regex
    except (TypeError, ValueError) as error:  # A schema from Python may hold anything.
        raise InvalidRequestError("json_schema", f"it is not valid: {str(error)[:300]}") from None


def _explain(param: str, problem: str) -> str:
    """llguidance's reason for refusing a grammar, without the rewritten source that it quotes."""
    subject = "it" if param == "regex" else "a pattern"
    if syntax := re.search(r"regex parse error:.*?\nerror: ([^\n]*)", problem, re.DOTALL):
        return f"{subject} is not valid, or not supported: {syntax[1]}"
    if "lookarounds not supported" in problem:
        return f"{subject} has \\b, \\B or an anchor in its middle, which is not supported"
    if "Regex is empty" in problem:
        return "no string meets its pattern, format, enum, minLength and maxLength at once"
    if "Unable to determine if regex is empty" in problem:
        return "a string's pattern, format, minLength and maxLength are too complex together; drop one"
    if "oneOf constraints" in problem:
        return "oneOf cannot be enforced unless its options plainly exclude each other; use anyOf"
    if "fuel" in problem:
        return f"it is too complex to compile; {SIMPLIFY[param]}"
    return f"it is not valid, or not supported: {problem[:300]}"
