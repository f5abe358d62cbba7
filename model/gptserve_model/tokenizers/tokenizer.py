"""Text to token ids, and each token id to the bytes that it adds to a text."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import tokenizers
from tokenizers import decoders, models, normalizers

from gptserve_model.errors import ModelError, TextError

END_OF_TEXT = "<|endoftext|>"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Tokenizers' settings differ on these: the start of a text, spaces, digits, accents and bytes.
PROBES = ["the tide is low", " Two  spaces,\n\ta tab.\n\n", "It's 12345.67 (or so)!", "naïve e\u0301 雪 🦊"]

# Byte-level BPE spells the printable bytes as themselves, and the others from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """A `tokenizer.json` that never drops a character silently and never appends EOS."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        try:
            self.inner = inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"the tokenizer cannot be read: {error}") from None
        inner.no_padding()
        inner.no_truncation()
        self.ids = frozenset(inner.get_vocab().values())
        self.added: dict[int, tokenizers.AddedToken] = inner.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in self.added.items() if token.special)
        decoder = json.dumps(json.loads(inner.decoder.__getstate__())) if inner.decoder else ""
        self._byte_level = '"ByteLevel"' in decoder
        self._byte_fallback = '"ByteFallback"' in decoder
        # Any ordinary token serves as the anchor, after which `_spell` decodes another.
        self._anchor_id = next((id_ for id_ in sorted(self.ids - self.special_ids) if self._is_text(id_)), 0)
        self._pieces: dict[int, bytes] = {}
        self.whole_texts: dict[int, str] = {}  # These are the pieces seen so far that are whole characters.
        self._labels: dict[int, str] = {}

        # Whatever the post-processor puts before the first token of a text counts as BOS.
        probe = inner.encode(inner.decode([self._anchor_id]))
        text_start = probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        self._bos_ids: list[int] = probe.ids[:text_start]
        # `encode` leaves out what it puts after the last token, since a prompt is to be continued.
        self.closing_ids: list[int] = probe.ids[text_start + probe.sequence_ids.count(0) :]
        if hasattr(inner.model, "unk_token"):
            # With an unknown token that is itself unknown, a gap in the vocabulary raises.
            inner.model.unk_token = "\0no such token"

    @classmethod
    def from_characters(cls, *texts: str) -> "Tokenizer":
        """A token for each character of `texts`, UTF-8 bytes for any other, and an end of text."""
        composed = normalizers.NFC()  # An accent is then the same however it was typed.
        characters = {character for text in texts for character in composed.normalize_str(text)}
        tokens = [*sorted(characters), *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {token: id_ for id_, token in enumerate(tokens)}
        inner = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        inner.normalizer = composed
        inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        inner.add_special_tokens([END_OF_TEXT])
        return cls(inner.to_str())

    def encode(self, text: str, with_bos: bool = True) -> list[int]:
        """The ids of `text`, after BOS if this tokenizer starts with one."""
        return self._bos_ids * with_bos + self.encode_parts([text])[0]

    def encode_parts(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with no BOS."""
        try:
            return self._encode(texts)
        except Exception:
            # The library does not say what it lacks, so each character and word is tried alone.
            text = " ".join(texts)
            letters = "" if isinstance(self.inner.model, models.WordLevel) else "".join(texts)
            for part in dict.fromkeys([*letters, *text.split()]):
                try:
                    self._encode([part])
                except Exception:
                    raise TextError(f"the model's tokenizer has no token for {part[:40]!a}") from None
            raise

    def piece(self, id_: int, first: bool = False) -> bytes:
        """What this token adds to a text. As a text's `first` token, it may lose a leading space."""
        if first and "\ufffd" not in (text := str(self.inner.decode([id_]))):
            return text.encode()
        if id_ not in self._pieces:
            self._pieces[id_] = self._spell(id_)
            with suppress(UnicodeDecodeError):
                self.whole_texts[id_] = self._pieces[id_].decode()
        return self._pieces[id_]

    def label(self, id_: int) -> str:
        """The token on its own, for display. Special tokens show their names."""
        if id_ not in self._labels:
            special = id_ in self.special_ids
            self._labels[id_] = (
                str(self.inner.id_to_token(id_))
                if special
                else self.piece(id_).decode(errors="backslashreplace")
            )
        return self._labels[id_]

    def decode(self, ids: Sequence[int]) -> str:
        """The whole text, with special tokens by name."""
        return b"".join(self._parts(ids)).decode(errors="replace")

    def starts(self, prompt: str | Sequence[int], with_bos: bool = True) -> list[int]:
        """The character at which each token begins: in a text as it was given, or in what ids decode to."""
        if not isinstance(prompt, str):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            return [0, *accumulate(len(decoder.decode(part)) for part in self._parts(prompt))][:-1]
        starts = [0] * len(self._bos_ids) * with_bos
        covered = 0
        for start, end in self.inner.encode_batch([prompt], add_special_tokens=False)[0].offsets:
            # The library may leave a token's leading space out of its offsets.
            gap = prompt[covered:start]
            starts.append(start - len(gap) + len(gap.rstrip()))
            covered = end
        return starts

    def id_of(self, token: str) -> int | None:
        """The id of the token with this name, or None if there is none."""
        id_: int | None = self.inner.token_to_id(token)
        return id_

    def _parts(self, ids: Sequence[int]) -> Iterator[bytes]:
        start = next((index for index, id_ in enumerate(ids) if id_ not in self.special_ids), 0)
        for index, id_ in enumerate(ids):
            yield self.label(id_).encode() if id_ in self.special_ids else self.piece(id_, index == start)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # The batch call releases the GIL, so a long prompt does not hold up other threads.
        return [encoding.ids for encoding in self.inner.encode_batch_fast(texts, add_special_tokens=False)]

    def _is_text(self, id_: int) -> bool:
        """Whether the token is whole characters, and not part of one or nothing."""
        text = self.inner.decode([id_])
        return bool(text) and "\ufffd" not in text

    def _is_added_text(self, id_: int) -> bool:
        """Whether a byte-level tokenizer holds this token as plain text, and not as a letter for each byte.

        An added token is plain text, unless it only repeats a byte or a word that the vocabulary had.
        """
        if id_ not in self.added:
            return False
        token = self.added[id_].content
        if self.inner.model.token_to_id(token) != id_:
            return True
        return len(token) > 1 and not self._is_text(id_)

    def _spell(self, id_: int) -> bytes:
        token = self.inner.id_to_token(id_)
        if token is None or id_ in self.special_ids:
            return b""
        if self._byte_level and self._is_added_text(id_):
            return str(self.added[id_].content).encode()
        if self._byte_level and all(letter in BYTE_OF_LETTER for letter in token):
            return bytes(BYTE_OF_LETTER[letter] for letter in token)
        if self._byte_fallback and (byte := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat the start of a text differently, so decode it after another token.
        before, after = self.inner.decode([self._anchor_id]), self.inner.decode([self._anchor_id, id_])
        return str(after[len(before) :]).encode()


def byte_count(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    """The size in UTF-8 of the text that `ids` spell."""
    return sum(len(tokenizer.piece(id_)) for id_ in ids)
