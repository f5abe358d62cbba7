"""Tokenizers from the many ways in which people keep a vocabulary."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.loading import read_tokenizer
from gptserve_model.formats.torch_files import Saved, flatten, read_plain_pickle, words
from gptserve_model.importing.inferring.stored import is_nanogpt, nanogpt_vocabulary
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.importing.tokenizer_objects.byte_pairs import from_ranks
from gptserve_model.storage.files import read_json, read_text
from gptserve_model.tokenizers.sentencepiece import convert_sentencepiece
from gptserve_model.tokenizers.tokenizer import Tokenizer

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
MERGED_FILES = ("vocab.json", "merges.txt")
# A file that has its companion beside it is only part of a tokenizer, so its folder is read.
COMPANIONS = {
    "tokenizer.json": "tokenizer_config.json",
    "vocab.json": "merges.txt",
    "merges.txt": "vocab.json",
}
FOLDER_FILES = ("tokenizer_config.json", "config.json")  # either makes it a Hugging Face folder
GPT2_VOCABULARIES = (50257, 50304)
STARTS, ENDS = ("<s>", "<bos>", "<sos>", "<|endoftext|>"), ("</s>", "<eos>", "<|endoftext|>")


class NoVocabulary(ModelError):
    """A checkpoint that holds no vocabulary, for which none was given."""


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, with how its texts begin and end."""

    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    is_stored: bool = False  # in the checkpoint, so the training run itself vouches for it


def choose_vocabulary(path: Path, saved: Saved, rows: int, settings: ImportSettings) -> Vocabulary:
    """The one that the settings name, or else the checkpoint's own. It must fit the embedding's `rows`."""
    if settings.tokenizer and settings.chars:
        raise ModelError("give --tokenizer or --chars, not both; a sample for settling options is --text")
    if settings.tokenizer == "none":
        return Vocabulary(None, GenerationDefaults())
    if settings.chars:
        return with_usual_ends(from_training_text(settings.chars, rows))
    if settings.tokenizer:
        vocabulary = open_vocabulary(settings.tokenizer)
    elif tokens := stored_vocabulary(saved.extras):
        vocabulary = replace(with_usual_ends(from_tokens(tokens)), is_stored=True)
    elif is_nanogpt(saved) and (file := nanogpt_vocabulary(path, saved)):
        vocabulary = open_vocabulary(str(file))
    elif is_nanogpt(saved) and rows in GPT2_VOCABULARIES:
        vocabulary = open_vocabulary("gpt2")
    else:
        likely = " (its size suggests --tokenizer gpt2)" if rows in GPT2_VOCABULARIES else ""
        raise NoVocabulary(
            f"it holds no vocabulary for its {rows} tokens{likely}. Give --chars TRAINING_TEXT for "
            "sorted(set(text)), --tokenizer FILE_OR_HUB_NAME, or --tokenizer none to work with token ids"
        )
    assert vocabulary.tokenizer
    check_size(vocabulary.tokenizer, rows)
    return vocabulary


def check_size(tokenizer: Tokenizer, rows: int) -> None:
    """An embedding has a row for each token, and perhaps some more that round its size up."""
    size = max(tokenizer.ids) + 1
    padded = rows % 8 == 0 and 0 < rows - size < max(128, rows // 50)
    if size != rows and not padded:
        raise ModelError(
            f"the tokenizer has {size} tokens and the embedding has {rows} rows, so it is another's"
        )


def open_vocabulary(name: str) -> Vocabulary:
    """From a file; or, with its special tokens and chat template, from a folder or a hub name."""
    path = Path(name).expanduser()
    if path.name in COMPANIONS and path.is_file() and path.with_name(COMPANIONS[path.name]).is_file():
        path = path.parent
    if path.is_dir():
        if not any((path / file).is_file() for file in FOLDER_FILES):
            return with_usual_ends(_read_bare_folder(path))
        name = str(path)
    elif path.exists() or path.suffix.lower() in FILE_SUFFIXES:
        return with_usual_ends(_read_file(path))
    elif name == "gpt2":
        name = "openai-community/gpt2"
    return with_own_ends(*read_tokenizer(name))


def with_own_ends(tokenizer: Tokenizer, defaults: GenerationDefaults) -> Vocabulary:
    """A Hugging Face tokenizer's own defaults, and the usual tokens where it names none."""
    usual = with_usual_ends(tokenizer).defaults
    ends = {
        "bos_id": usual.bos_id if defaults.bos_id is None else defaults.bos_id,
        "eos_ids": tuple(dict.fromkeys([*defaults.eos_ids, *usual.eos_ids])),
        "on_context_full": usual.on_context_full,  # the folder's is for the model that it came with
    }
    return Vocabulary(tokenizer, defaults.model_copy(update=ends))


def _read_bare_folder(folder: Path) -> Tokenizer:
    """As the tokenizers library saves one, with no settings that would tell transformers its class."""
    if (folder / "tokenizer.json").is_file():
        return _read_file(folder / "tokenizer.json")
    if not all((folder / file).is_file() for file in MERGED_FILES):
        raise ModelError(f"{folder} holds no tokenizer.json, and no vocab.json with a merges.txt")
    vocabulary, lines = read_json(folder / "vocab.json"), read_text(folder / "merges.txt").split("\n")
    if (
        not isinstance(vocabulary, dict) or "Ġ" not in vocabulary
    ):  # which is how a byte-level one spells space
        raise ModelError(
            "vocab.json is not of a byte-level BPE, so its rules are unknown; give a tokenizer.json"
        )
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    try:
        inner = tokenizers.ByteLevelBPETokenizer(vocabulary, merges)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"vocab.json and merges.txt do not fit together: {error}") from None
    merged = set(map("".join, merges))
    inner.add_special_tokens(
        [token for token in vocabulary if SPECIAL.fullmatch(token) and token not in merged]
    )
    return Tokenizer(inner.to_str())


def with_usual_ends(tokenizer: Tokenizer) -> Vocabulary:
    def ids(names: tuple[str, ...]) -> list[int]:
        spellings = [spelling for name in names for spelling in (name, name.upper())]
        return [id_ for name in spellings if (id_ := tokenizer.id_of(name)) is not None]

    defaults = GenerationDefaults(bos_id=next(iter(ids(STARTS)), None), eos_ids=tuple(ids(ENDS)))
    return Vocabulary(tokenizer, defaults)


def _read_file(path: Path) -> Tokenizer:
    if not path.stat().st_size:
        raise ModelError(f"{path.name} is empty")
    suffix = path.suffix.lower()
    if suffix == ".model":
        return Tokenizer(convert_sentencepiece(path))
    if suffix in (".pkl", ".pickle"):
        content = read_plain_pickle(path)
        if tokenizer := _from_bytes(content):
            return tokenizer
    elif suffix == ".json":
        content = read_json(path)
        if isinstance(content, dict) and isinstance(content.get("model"), dict):
            return from_definition(json.dumps(content))
    else:
        content = [line.strip() for line in read_text(path).rstrip().split("\n")]
    tokens = as_tokens(content) or stored_vocabulary(dict(flatten(content)))
    if not tokens:
        raise ModelError(
            f"{path.name} holds no vocabulary: a list of distinct tokens, or a stoi or itos mapping"
        )
    return from_tokens(tokens)


def from_definition(definition: str) -> Tokenizer:
    """From the JSON of the tokenizers library, as training code leaves it."""
    inner = tokenizers.Tokenizer.from_str(Tokenizer(definition).definition)  # That names a fault in it.
    if getattr(inner.model, "dropout", None):  # It is for training, and is random.
        inner.model.dropout = None
    # Training needs no decoder, so it is often left out.
    if not inner.decoder and '"ByteLevel"' in json.dumps(json.loads(definition).get("pre_tokenizer")):
        inner.decoder = decoders.ByteLevel()
    return Tokenizer(inner.to_str())


def _from_bytes(content: Any) -> Tokenizer | None:
    """A byte-level BPE whose ids are the order of its merges, alone or inside a pickled dict or object."""
    parts = {path.rpartition(".")[2].lstrip("_"): value for path, value in flatten(content)}
    for mapping in (value for value in (content, *parts.values()) if isinstance(value, dict)):
        ranks = {k: v for k, v in mapping.items() if isinstance(k, bytes) and type(v) is int}
        ranks = ranks or {v: k for k, v in mapping.items() if isinstance(v, bytes) and type(k) is int}
        if ranks and len(ranks) == len(mapping):
            if sum(len(token) == 1 for token in ranks) < 256:
                raise ModelError("its tokens are bytes, but some of the 256 single bytes are missing")
            texts = {token.decode("latin-1"): id_ for token, id_ in ranks.items()}
            special = {
                text: id_ for text, id_ in texts.items() if text.startswith("<|") and SPECIAL.fullmatch(text)
            }
            ranks = {token: id_ for token, id_ in ranks.items() if id_ not in special.values()}
            pattern = parts.get("pat_str") or parts.get("pattern")
            if isinstance(parts.get("special_tokens"), dict):
                special |= parts["special_tokens"]
            return from_ranks(ranks, pattern if isinstance(pattern, str) else None, special)
    return None


def from_training_text(path: Path, rows: int) -> Tokenizer:
    """`sorted(set(text))`, for the text as `open(path, encoding="utf-8").read()` gives it."""
    characters = set(read_text(path))
    if not characters:
        raise ModelError(f"{path.name} is empty; --chars needs the text that the model was trained on")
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
            "this vocabulary is of word pieces, which also need their rules; give a tokenizer.json, "
            "or put its merges.txt beside a vocab.json"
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
