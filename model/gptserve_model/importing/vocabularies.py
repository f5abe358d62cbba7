"""Tokenizers from the many ways in which people keep a vocabulary."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from gptserve_model.errors import ModelError
from gptserve_model.files import read_json, read_text
from gptserve_model.importing.huggingface import download_file
from gptserve_model.importing.names import words
from gptserve_model.importing.reading import flatten, read_plain_pickle
from gptserve_model.importing.sentencepiece import convert_sentencepiece
from gptserve_model.tokenizer import Tokenizer

VOCABULARY_WORDS = {
    "stoi",
    "itos",
    "vocab",
    "vocabulary",
    "chars",
    "characters",
    "tokens",
    "words",
    "idx",
    "id",
}
SPECIAL = re.compile(r"<\|?/?\w+\|?>|\[[A-Z]+\]")
FILE_SUFFIXES = (".json", ".pkl", ".pickle", ".model", ".txt")


def open_tokenizer(name: str) -> Tokenizer:
    """From a file, a folder with a tokenizer.json, or a hub name."""
    path = Path(name).expanduser()
    if not path.exists() and path.suffix.lower() not in FILE_SUFFIXES:
        path = download_file("openai-community/gpt2" if name == "gpt2" else name, "tokenizer.json")
    elif path.is_dir():
        path /= "tokenizer.json"
    suffix = path.suffix.lower()
    if suffix == ".model":
        return Tokenizer(convert_sentencepiece(path))
    if suffix in (".pkl", ".pickle"):
        content = read_plain_pickle(path)
    elif suffix == ".json":
        content = read_json(path)
        if isinstance(content, dict) and isinstance(content.get("model"), dict):
            return Tokenizer(json.dumps(content))
    else:
        content = [line.strip() for line in read_text(path).rstrip().split("\n")]
    tokens = as_tokens(content) or stored_vocabulary(dict(flatten(content)))
    if not tokens:
        raise ModelError(
            f"{path.name} holds no vocabulary: a list of distinct tokens, or a stoi or itos mapping"
        )
    return from_tokens(tokens)


def from_training_text(path: Path, rows: int) -> Tokenizer:
    """`sorted(set(text))`, for the text as `open(path, encoding="utf-8").read()` gives it."""
    characters = set(read_text(path))
    # That call keeps a BOM as a character. Whether the author's did, the embedding's size shows.
    if len(characters) + 1 == rows and path.read_bytes().startswith(b"\xef\xbb\xbf"):
        characters.add("\ufeff")
    if len(characters) != rows and (len(characters) > rows or rows % 64):  # models pad to a multiple of 64
        raise ModelError(
            f"{path.name} has {len(characters)} distinct characters and the embedding has {rows} rows; "
            "--chars needs exactly the text that the model was trained on"
        )
    return from_tokens(dict(enumerate(sorted(characters))))


def stored_vocabulary(extras: dict[str, Any]) -> dict[int, str] | None:
    """The largest list or mapping of tokens whose name says that it is one."""
    named = (
        value for path, value in extras.items() if VOCABULARY_WORDS & set(words(path.rpartition(".")[2]))
    )
    return max(filter(None, map(as_tokens, named)), key=len, default=None)


def as_tokens(value: Any) -> dict[int, str] | None:
    """Id to token, from a list, a string of characters, or a mapping in either direction."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, list | tuple) or (isinstance(value, str) and len(value) > 16):
        pairs = list(enumerate(value))
    elif isinstance(value, dict) and all(isinstance(token, str) for token in value.values()):
        pairs = [(int(id_) if str(id_).isdecimal() else None, token) for id_, token in value.items()]
    elif isinstance(value, dict):
        pairs = [(id_, token) for token, id_ in value.items()]
    if len(pairs) < 2 or not all(type(id_) is int and id_ >= 0 and isinstance(t, str) for id_, t in pairs):
        return None
    tokens = dict(pairs)
    return tokens if len(set(tokens.values())) == len(pairs) else None


def from_tokens(tokens: dict[int, str]) -> Tokenizer:
    """By character if every ordinary token is one, and otherwise by word."""
    vocabulary = {token: id_ for id_, token in tokens.items()}
    ordinary = [token for token in vocabulary if not SPECIAL.fullmatch(token)]
    if all(len(token) <= 1 for token in ordinary):
        inner = tokenizers.Tokenizer(models.BPE(vocabulary, []))
        inner.decoder = decoders.Fuse()
    elif any(token.startswith(("Ġ", "▁", "##")) or token.endswith("</w>") for token in ordinary):
        raise ModelError(
            "this vocabulary is of word pieces, which also need their rules; give a tokenizer.json"
        )
    else:
        inner = tokenizers.Tokenizer(models.WordLevel(vocabulary))
        # If punctuation never clings to a word of the vocabulary, the author split it off.
        clings = any(re.search(r"\w[^\w\s'-]|[^\w\s'-]\w", token) for token in ordinary)
        word = r"\S+" if clings else r"\w+" + "".join(
            rf"(?:{mark}\w+)*" for mark in "'-" if any(re.search(rf"\w{mark}\w", token) for token in ordinary)
        ) + r"|\S"  # fmt: skip
        pattern = tokenizers.Regex(word + ("|\n" if "\n" in vocabulary else ""))
        inner.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    inner.add_special_tokens([token for token in vocabulary if SPECIAL.fullmatch(token)])
    return Tokenizer(inner.to_str())
