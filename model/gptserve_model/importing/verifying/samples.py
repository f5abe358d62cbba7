"""The texts on which an import measures loss: the user's own, and a sample of English."""

import logging
import re
from functools import cache
from importlib.resources import files
from pathlib import Path

from gptserve_model.errors import ModelError, TextError
from gptserve_model.importing.verifying.losses import Sample
from gptserve_model.storage.files import read_text
from gptserve_model.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

EXCERPTS, EXCERPT_CHARACTERS = 8, 25_000  # enough tokens for any test, and quick to encode
ENGLISH_COVERAGE = 0.7  # with less of it left, as in the alphabet of DNA, the sample is no longer English


def own_sample(path: Path, tokenizer: Tokenizer, may_be_alphabet: bool) -> tuple[Sample | None, float]:
    """The user's text, unless it only lists characters; and the share of it that has tokens."""
    text = read_text(path)
    if not text.strip():
        raise ModelError(f"{path.name} is empty; give some of the text that the model was trained on")
    if may_be_alphabet and len(text) <= 2 * len(set(text)):  # each character once, perhaps with a separator
        return None, 1.0
    if len(text) > EXCERPTS * EXCERPT_CHARACTERS:
        starts = range(0, len(text) // EXCERPTS * EXCERPTS, len(text) // EXCERPTS)
        text = "".join(text[start : start + EXCERPT_CHARACTERS] for start in starts)
    ids, coverage = _encode_known(text, tokenizer)
    if coverage < 1:
        log.info(
            "The tokenizer has no tokens for %.2g%% of your text, which is left out.", 100 - 100 * coverage
        )
    return Sample(ids, own=True) if len(ids) > 1 else None, coverage


def english_sample(tokenizer: Tokenizer) -> Sample | None:
    """Prose, dialogue and verse in plain ASCII, unless the vocabulary cannot spell it."""
    text = files(__package__).joinpath("english.txt").read_text(encoding="utf-8")
    ids, coverage = _encode_known(text, tokenizer)
    return Sample(ids, own=False) if coverage >= ENGLISH_COVERAGE else None


def _encode_known(text: str, tokenizer: Tokenizer) -> tuple[list[int], float]:
    """The ids of the text without the characters or words that have no token, and the share that is kept."""

    @cache
    def has_tokens(part: str) -> bool:
        try:
            tokenizer.encode_parts([part])
        except TextError:
            return False
        return True

    def known(word: str) -> str:
        if has_tokens(word):
            return word
        rest = "".join(filter(has_tokens, word))
        return rest if 2 * len(rest) >= len(word) and has_tokens(rest) else ""

    if has_tokens(text):
        return tokenizer.encode(text), 1.0
    kept = [known(word) for word in re.findall(r"\S+|\s", text)]
    return tokenizer.encode("".join(kept)), sum(map(len, kept)) / len(text)
