"""Structured output: which tokens a JSON Schema or a regular expression allows next."""

import copy
import json
import time
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.schemas import enforceable
from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo
from gptserve_model.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 100_000
# Fixed separators, or a model that loves newlines would never finish. A schema cannot change these.
JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_OPTIONS |= {"whitespace_pattern": None, "lenient": False, "coerce_one_of": False}
SPECIAL = b"\xff"  # llguidance's mark on a token that is not text


class _Vocabulary:
    """A tokenizer as llguidance asks for it. A model with no EOS is lent one past its vocabulary."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        self.eos_ids = list(eos_ids or [size])
        self.eos_token_id = self.eos_ids[0]
        pieces = [b"" if id_ in self.eos_ids else tokenizer.piece(id_) for id_ in range(size + 1)]
        self.tokens = [piece or SPECIAL + b"<%d>" % id_ for id_, piece in enumerate(pieces)]
        self._ids = {piece: id_ for id_, piece in reversed(list(enumerate(pieces))) if piece}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for forced text: the usual ones if they spell it exactly, or else the longest."""
        try:
            ids = self._tokenizer.encode_parts([text.decode()])[0]
            if b"".join(self.tokens[id_] for id_ in ids) == text:
                return ids
        except (TextError, UnicodeDecodeError):
            pass
        ids = []
        while size := next((n for n in range(min(len(text), 32), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids


class Grammars:
    """Made once for a model, at load, because indexing a large vocabulary holds the GIL."""

    def __init__(self, model: ModelInfo) -> None:
        self._size = model.config.vocab_size
        self._vocabulary = model.tokenizer and _Vocabulary(
            model.tokenizer, self._size, model.defaults.eos_ids
        )
        self._index = self._vocabulary and LLTokenizer(
            TokenizerWrapper(self._vocabulary), eos_token=self._vocabulary.eos_ids
        )

    def compile(self, schema: dict[str, Any] | None, regex: str | None) -> "Constraint":
        """Releases the GIL for the slow part."""
        param, source = ("regex", regex) if regex is not None else ("json_schema", json.dumps(schema))
        if not (self._vocabulary and self._index):
            raise InvalidRequestError(param, "this model has no tokenizer, so its answers have no text")
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(param, f"it is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
        try:
            if regex is None:
                grammar = LLMatcher.grammar_from_json_schema(
                    json.dumps(enforceable(schema)), overrides=JSON_OPTIONS
                )
            else:
                grammar = LLMatcher.grammar_from_regex(source)
        except ValueError as error:
            raise InvalidRequestError(param, f"it is not valid: {str(error)[:300]}") from None
        matcher = LLMatcher(self._index, grammar, log_level=0)
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise InvalidRequestError(param, f"it is not valid, or not supported: {problem[:300]}")

        forced = matcher.deep_copy().compute_ff_bytes()
        spelled = sum(len(self._vocabulary.tokens[id_]) for id_ in self._vocabulary(forced))
        constraint = Constraint(matcher, self._size, param)
        if spelled < len(forced) or constraint.stuck:
            lacking = (
                f": it has no token for {forced[spelled:].decode(errors='replace')[0]!a}"
                if forced[spelled:]
                else ""
            )
            raise InvalidRequestError(param, f"the model's vocabulary cannot spell the output{lacking}")
        return constraint


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, size: int, param: str) -> None:
        self._matcher, self._size, self._param = matcher, size, param
        self._look_ahead()

    def copy(self) -> "Constraint":
        """Shares the current mask, which is replaced and never changed."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def allows(self, token: int) -> bool:
        return bool(self.allowed[token // 32] >> token % 32 & 1)

    def forced(self) -> int | None:
        """The one token that may come next, if there is no other."""
        if np.count_nonzero(self.allowed) != 1:
            return None
        word = int(np.flatnonzero(self.allowed)[0])
        bits = int(self.allowed[word]) & 0xFFFFFFFF
        return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def dead_end(self) -> InvalidRequestError:
        return InvalidRequestError(self._param, "the model's vocabulary cannot go on from the text so far")

    def _look_ahead(self) -> None:
        matcher, words, started = self._matcher, -(-self._size // 32), time.perf_counter()
        accepting = matcher.is_accepting()
        self.allowed: NDArray[np.int32] = np.frombuffer(matcher.compute_bitmask(), np.int32)[:words].copy()
        if self._size % 32:  # clear the lent EOS
            self.allowed[-1] &= (1 << self._size % 32) - 1
        blocked = matcher.is_stopped() or not self.allowed.any()
        self.complete, self.stuck = blocked and accepting, blocked and not accepting
        self.seconds = time.perf_counter() - started  # the next mask is likely to take as long
