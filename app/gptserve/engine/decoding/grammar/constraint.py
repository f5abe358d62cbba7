"""Structured output: which tokens a JSON Schema or a regular expression allows next."""

import copy
import math
import re
import time
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from gptserve.engine.decoding.grammar.vocabulary import Vocabulary
from gptserve.engine.errors import InvalidRequestError

# These count work and not time, so a grammar passes or fails alike under any load. A mask that uses all of
# its fuel holds a step up for 20 to 70 ms. A state takes 1 to 4 kB, and one mask adds a few thousand at most.
MASK_FUEL = 1_000_000
MAX_LEXER_STATES = 50_000
# A grammar as hungry as \w{1,50000} takes hundreds of tokens to fill a lexer, so one that fills it again
# within this many is too complex.
TOKENS_BETWEEN_RESTARTS = 16
NO_TOKEN_FITS = "NoExtensionBias"  # llguidance reports an empty mask with this error.
SIMPLIFY = {
    "regex": "use fewer options, or fewer repeats inside repeats",
    "json_schema": "look for repeats inside repeats, a large multipleOf, endless recursion or many options",
    "tools": "offer fewer tools, or simplify their parameters",
}

JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
EXPONENT_BEGUN = re.compile(rb"[0-9]+(?:\.[0-9]+)?[eE]\+?[0-9]*")
NUMBER_BYTES = b"0123456789.eE+"


@dataclass(frozen=True, eq=False)
class Grammar:
    """A schema, a regex or calls in llguidance's form, with the vocabulary that must spell it."""

    param: str
    source: str
    vocabulary: Vocabulary
    index: LLTokenizer
    is_slow: bool = False  # Starting it on the engine's thread would hold up every stream.

    def start(self, index: LLTokenizer | None = None) -> LLMatcher:
        """A matcher with a lexer of its own. Releases the GIL."""
        limits = LLParserLimits(
            step_lexer_fuel=MASK_FUEL, max_lexer_states=MAX_LEXER_STATES, verbose_errors=False
        )
        return LLMatcher(index or self.index, self.source, log_level=0, limits=limits)

    def spell(self, tokens: list[int]) -> bytes:
        return b"".join([self.vocabulary.tokens[token] for token in tokens])

    def can_go_on(self, tokens: list[int]) -> bool:
        """Whether a vocabulary of every byte could continue this text."""
        matcher = self.start(LLTokenizer("byte"))
        matcher.consume_tokens(list(self.spell(tokens)))
        matcher.compute_bitmask()
        return not matcher.get_error().startswith(NO_TOKEN_FITS)


class Constraint:
    """One answer's place in its grammar.

    llguidance builds its lexer as it goes, within limits, and its copies of a matcher share the lexer and
    its failure. So each answer has a lexer that sees only that answer's tokens, and guesses use another.
    """

    def __init__(self, grammar: Grammar, matcher: LLMatcher | None = None) -> None:
        """The start of the grammar. Unless it is given a fresh `matcher`, this compiles one."""
        self._grammar, self._matcher = grammar, matcher or grammar.start()
        self._tokens: list[int] = []
        self._number = b""  # This is the end of the text, as far back as it could be a number.
        self._is_guess, self._restarted_at = False, 0
        # Guesses start from this matcher, which has taken this many tokens.
        self._guess_matcher, self._guess_tokens_taken = grammar.start() if grammar.is_slow else None, 0
        self._raw_mask = b""  # This is llguidance's last mask, unless `allowed` has been narrowed since.
        self._update_mask()

    def for_guess(self) -> "Constraint":
        """The same place, cheaply. Nothing that is done with it changes what becomes of the answer."""
        matcher = self._matcher
        if not self._is_guess:
            matcher = self._guess_matcher = self._guess_matcher or self._grammar.start()
            matcher.consume_tokens(self._tokens[self._guess_tokens_taken :])
            self._guess_tokens_taken = len(self._tokens)
        twin = copy.copy(self)
        twin._matcher = matcher.deep_copy()
        twin._tokens, twin._is_guess = self._tokens.copy(), True
        return twin

    def rewind(self) -> None:
        """Go back to the start, without compiling again."""
        self._matcher.reset()
        if self._guess_matcher:
            self._guess_matcher.reset()
        self._tokens, self._number, self._guess_tokens_taken, self._restarted_at = [], b"", 0, 0
        self._update_mask()

    def take(self, text: str) -> bool:
        """Advance over text that was sampled before the grammar began, or return False if it does not fit."""
        vocabulary = self._grammar.vocabulary
        tokens: list[int] = []
        for piece in vocabulary.split_at_special(text):
            tokens += (
                [piece] if isinstance(piece, int) else vocabulary.tokenize(piece.encode(errors="replace"))
            )
        if self._matcher.validate_tokens(tokens) < len(tokens):
            return False
        for token in tokens:
            self.advance(token)
        return True

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)
        if self._grammar.param != "regex":
            text = self._number + self._grammar.vocabulary.tokens[token]
            self._number = text[len(text.rstrip(NUMBER_BYTES)) :]
        self._update_mask()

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
        """Why the answer is `stuck`."""
        count = len(self._tokens)
        if failure := self._failure():
            advice = SIMPLIFY[self._grammar.param]
            problem = f"it is too complex to follow past token {count}; {advice} ({failure[:200]})"
        elif not self._grammar.can_go_on(self._tokens):
            problem = "nothing that it allows can follow the text so far" if count else "no text matches it"
        elif count:
            problem = "the model's vocabulary cannot go on from the text so far"
        else:
            problem = "the model's vocabulary cannot spell the output"
        return InvalidRequestError(self._grammar.param, problem)

    def _failure(self) -> str:
        """The matcher's error, unless that only says that no token fits."""
        error = self._matcher.get_error().partition("\n")[0]
        return "" if error == NO_TOKEN_FITS else error

    def _may_restart(self) -> bool:
        aged = len(self._tokens) >= self._restarted_at + TOKENS_BETWEEN_RESTARTS
        return aged and not self._is_guess and bool(self._failure())

    def _restart(self) -> None:
        self._matcher, self._restarted_at = self._grammar.start(), len(self._tokens)
        if self._tokens:
            self._matcher.consume_tokens(self._tokens)

    def _update_mask(self) -> None:
        size, started = self._grammar.vocabulary.size, time.perf_counter()
        accepting, mask = self._matcher.is_accepting(), self._matcher.compute_bitmask()
        if self._matcher.is_error() and self._may_restart():
            self._restart()  # The lexer may only be full of states that a long answer has left behind.
            accepting, mask = self._matcher.is_accepting(), self._matcher.compute_bitmask()
        may_overflow = self._number and EXPONENT_BEGUN.fullmatch(self._number)
        self.mask_changed = bool(may_overflow) or mask != self._raw_mask
        if self.mask_changed:
            # The mask is replaced and never changed afterwards, since copies and specs share it.
            self.allowed: NDArray[np.int32] = np.frombuffer(mask, np.int32)[: -(-size // 32)].copy()
            if size % 32:  # The EOS that was lent to llguidance lies past the vocabulary.
                self.allowed[-1] &= (1 << size % 32) - 1
            if may_overflow:
                self._forbid_overflow()
            self._raw_mask = b"" if may_overflow else mask
        blocked = self._matcher.is_stopped() or not np.count_nonzero(self.allowed)
        # A matcher that fails stops too, and offers EOS as if the answer were whole.
        self.complete = blocked and accepting and not self._matcher.is_error()
        self.stuck = blocked and not self.complete
        self.seconds = time.perf_counter() - started  # The next mask is likely to take as long.

    def _forbid_overflow(self) -> None:
        """Clients would read 1e999 as infinity, and no schema can forbid it and keep 6e23."""
        outside_strings = JSON_STRING.sub(b"", self._grammar.spell(self._tokens))
        if b'"' in outside_strings:
            return  # The digits are inside a string.
        if self._grammar.param == "tools" and outside_strings.count(b"{") == outside_strings.count(b"}"):
            return  # They are in a name or an id that stands outside the JSON.
        for token, digits in self._grammar.vocabulary.digit_tokens.items():
            if self.allows(token) and math.isinf(float(self._number + digits)):
                self.allowed.view(np.uint32)[token // 32] ^= 1 << token % 32
