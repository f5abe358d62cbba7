"""A tokenizer in the form that llguidance needs."""

import re

from llguidance import LLTokenizer, TokenizerWrapper

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer

FORCED_BYTES = 512  # This holds several of the longest tokens, so the cut does not change the first.
SPECIAL = b"\xff"  # llguidance puts this mark on a token that is not text.
# llguidance can allow each of these sets of tokens at once, where a string takes any text. These are its own
# sets, less the two line separators that "." does not match in JavaScript.
TEXT = r'[^"\\\x00-\x1F\x7F\u2028\u2029]'
SLICES = [r"[\x20\x0A\x0D\x09]+", TEXT + "{1,10}", TEXT + "{1,30}", TEXT + "+"]
EXPONENT_PIECE = re.compile(rb"\+?[0-9]+")


class Vocabulary:
    """A tokenizer as llguidance asks for it. A model with no EOS is lent one past its vocabulary."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> None:
        self._tokenizer, self.size = tokenizer, size
        self.eos_ids = list(eos_ids or [size])
        self.eos_token_id = self.eos_ids[0]
        pieces = [b"" if id_ in self.eos_ids else tokenizer.piece(id_) for id_ in range(size + 1)]
        self.tokens = [piece or SPECIAL + b"<%d>" % id_ for id_, piece in enumerate(pieces)]
        self._ids = {piece: id_ for id_, piece in reversed(list(enumerate(pieces))) if piece}
        self.digit_tokens = {
            id_: digits[0]
            for id_, piece in enumerate(pieces[:size])
            if (digits := EXPONENT_PIECE.match(piece))
        }
        self._special_ids = {tokenizer.label(id_): id_ for id_ in tokenizer.special_ids}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_names = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def index(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self), eos_token=self.eos_ids, slices=SLICES)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks at each step for all the text that is forced, and needs only the first token."""
        if len(text) > FORCED_BYTES:
            text = text[:FORCED_BYTES].decode(errors="ignore").encode()
        return self.tokenize(text)

    def tokenize(self, text: bytes) -> list[int]:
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

    def split_at_special(self, text: str) -> list[str | int]:
        """The text's pieces, with the id of each special token that it names."""
        pieces = filter(None, self._special_names.split(text))
        return [self._special_ids.get(piece, piece) for piece in pieces]
