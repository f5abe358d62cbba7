"""Tokenizes a rendered chat so that only the template, and never a message, writes a control token."""

import re
import secrets
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

import tokenizers

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer

FIRST_PLACEHOLDER = 0xDC00  # Placeholders are lone surrogates, which no text that can be tokenized has.


class ControlTokens:
    """The added tokens that give a conversation its structure.

    A conversation is rendered twice: as it is, and `escaped`, with a placeholder for each character that
    begins a control token. However a template cuts and joins the messages, the control tokens in the second
    rendering are its own.
    """

    def __init__(self, tokenizer: Tokenizer, ids: Collection[int]) -> None:
        self.ids = frozenset(ids)
        self._tokenizer = tokenizer
        self._names = {id_: tokenizer.added[id_].content for id_ in ids}
        self._ids = {name: id_ for id_, name in self._names.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        # With no control tokens, "(?!)" matches nowhere.
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        openers = sorted({name[0] for name in self._ids})
        self._placeholders = {opener: chr(FIRST_PLACEHOLDER + rank) for rank, opener in enumerate(openers)}
        self._secret = secrets.token_hex(16)

    def escaped(self, value: Any) -> Any:
        """JSON data with placeholders in every string."""
        if isinstance(value, str):
            for opener, placeholder in self._placeholders.items():
                value = value.replace(opener, placeholder)
            return value
        if isinstance(value, dict):
            return {self._escaped_key(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def encode(self, text: str, escaped_text: str) -> list[int]:
        """The usual ids of `text`, unless they hold control tokens that `escaped_text` lacks."""
        ids = self._tokenizer.encode_parts([text])[0]
        written = Counter(self._pattern.findall(escaped_text))
        read = Counter(self._names[id_] for id_ in ids if id_ in self._names)
        # Both counts matter, since a normalizer can make a token of other text, or fail to read a name.
        if all(max(count, text.count(name)) <= written[name] for name, count in read.items()):
            return ids
        return self._encode_escaped(escaped_text)

    def _escaped_key(self, key: str) -> str:
        """A template looks keys up by name, so a plain word stays as it is."""
        return key if key.isidentifier() and key not in self._ids else str(self.escaped(key))

    def _encode_escaped(self, escaped_text: str) -> list[int]:
        """Give the template's control tokens secret names, so that their usual names are read as text."""
        text = self._pattern.sub(lambda found: self._secret_name(self._ids[found[0]]), escaped_text)
        for opener, placeholder in self._placeholders.items():
            text = text.replace(placeholder, opener)
        renamed, real_ids = self._renamed_tokenizer
        ids: list[int] = []
        try:
            (encoding,) = renamed.encode_batch([text], add_special_tokens=False)
            for id_, token in zip(encoding.ids, encoding.tokens, strict=True):
                if id_ in real_ids:
                    ids.append(real_ids[id_])
                elif token in self._ids:  # The vocabulary also has the name as one of its ordinary pieces.
                    ids += [piece.id for letter in token for piece in renamed.model.tokenize(letter)]
                else:
                    ids.append(id_)
        except Exception:  # The library raises nothing narrower.
            raise TextError("one holds a special token's name, which the tokenizer cannot spell") from None
        return ids

    def _secret_name(self, id_: int) -> str:
        return f"<{self._secret}:{id_}>"

    @cached_property
    def _renamed_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same tokenizer with secret names for the control tokens, and our id for each added token."""
        usual = self._tokenizer.inner
        renamed = tokenizers.Tokenizer(usual.model)  # The vocabulary is shared, and not copied.
        renamed.normalizer = usual.normalizer
        renamed.pre_tokenizer = usual.pre_tokenizer
        added = dict(self._tokenizer.added)
        for id_ in self._names:
            added[id_] = tokenizers.AddedToken(
                self._secret_name(id_), lstrip=added[id_].lstrip, rstrip=added[id_].rstrip, normalized=False
            )
        renamed.add_tokens(list(added.values()))
        renamed_ids = {token.content: id_ for id_, token in renamed.get_added_tokens_decoder().items()}
        return renamed, {renamed_ids[token.content]: id_ for id_, token in added.items()}
