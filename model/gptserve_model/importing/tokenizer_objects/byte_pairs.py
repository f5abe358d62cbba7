"""A byte-level BPE from the ranks of its tokens, which is how tiktoken holds one."""

import re
from collections.abc import Mapping

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from gptserve_model.errors import ModelError
from gptserve_model.tokenizers.tokenizer import BYTE_OF_LETTER, Tokenizer


def from_ranks(ranks: Mapping[bytes, int], pattern: str | None, special: Mapping[str, int]) -> Tokenizer:
    """Within each match of `pattern`, the neighbours that make the token of the lowest rank are joined."""
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    ranked = sorted(ranks, key=ranks.__getitem__)
    vocabulary = {token.decode("latin-1").translate(letters): ranks[token] for token in ranked}
    splits = ((token[:at], token[at:]) for token in vocabulary for at in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    # Special tokens go into the vocabulary, or they would be numbered afresh.
    inner = tokenizers.Tokenizer(models.BPE(vocabulary | dict(special), merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(_regex(pattern), "removed", invert=True)] if pattern else []
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_letters])
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(special))
    return Tokenizer(inner.to_str())


def _regex(pattern: str) -> tokenizers.Regex:
    """To Oniguruma, `{1,3}+` is a repetition and not possessive, and `$` is the end of any line."""
    pattern = re.sub(r"(\{\d+,\d*\})\+", r"\1", pattern)
    pattern = re.sub(r"(?<!\\)\$(?=\||\)|\Z)", r"\\z", pattern)
    try:
        return tokenizers.Regex(pattern)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"its pattern cannot be read: {error}") from None
