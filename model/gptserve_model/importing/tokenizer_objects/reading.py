"""Tells what kind of thing a `tokenizer=` argument is, and reads a vocabulary from it."""

import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.formats.huggingface.hub import HUB_NAME
from gptserve_model.importing.tokenizer_objects.byte_pairs import from_ranks
from gptserve_model.importing.tokenizer_objects.functions import Functions
from gptserve_model.importing.vocabularies import (
    FILE_SUFFIXES,
    Vocabulary,
    as_tokens,
    check_size,
    from_definition,
    from_tokens,
    open_vocabulary,
    with_own_ends,
    with_usual_ends,
)
from gptserve_model.tokenizers.sentencepiece import convert_sentencepiece
from gptserve_model.tokenizers.tokenizer import Tokenizer

KINDS = (
    "a file, folder or hub name; a list, string or dict of tokens; a tokenizers, transformers, tiktoken or "
    "SentencePiece object; or a pair (encode, decode)"
)


def vocabulary_of(given: Any, rows: int) -> Vocabulary:
    """For a model with `rows` logits, which the tokenizer has to fit."""
    if given is None or (isinstance(given, str) and given == "none"):
        return Vocabulary(None, GenerationDefaults())
    try:
        vocabulary = read_vocabulary(given, rows)
    except (GptserveError, OSError) as error:
        raise ModelError(f"tokenizer: {error}") from None
    assert vocabulary.tokenizer
    check_size(vocabulary.tokenizer, rows)
    return vocabulary


def is_name(given: Any, rows: int) -> bool:
    """Whether it names a tokenizer, as `--tokenizer` does, and is not a string of its characters."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    # Unlike Path's, this test does not raise on a long string.
    if os.path.exists(given) or len(set(given)) < len(given):  # noqa: PTH110
        return True
    return len(given) != rows and bool(HUB_NAME.fullmatch(given) or given.endswith(FILE_SUFFIXES))


def read_vocabulary(given: Any, rows: int) -> Vocabulary:
    """`vocabulary_of`, without the check of its size."""
    if is_name(given, rows):
        return open_vocabulary(os.fspath(given))
    if isinstance(given, tuple | list) and len(given) == 2 and all(map(callable, given)):
        return _from_functions(Functions(*given), rows)
    if isinstance(given, str | list | tuple | Mapping):
        return with_usual_ends(_from_collection(given))
    if vocabulary := _from_library(given, rows):
        return vocabulary
    if callable(getattr(given, "encode", None)) and callable(getattr(given, "decode", None)):
        return _from_functions(Functions(given.encode, given.decode), rows)
    raise ModelError(f"a {type(given).__name__} is not a tokenizer; give {KINDS}")


def _from_collection(given: str | list[Any] | tuple[Any, ...] | Mapping[Any, Any]) -> Tokenizer:
    if tokens := as_tokens(dict(given) if isinstance(given, Mapping) else list(given)):
        return from_tokens(tokens)
    raise ModelError(
        "it must hold distinct strings, as a list or as a dict between them and their ids. "
        "For tokens that are bytes, give (encode, decode) or a tiktoken object"
    )


def _from_library(given: Any, rows: int) -> Vocabulary | None:
    """The libraries are known by their classes' modules, so that none has to be imported to ask."""
    libraries = {base.__module__.partition(".")[0] for base in type(given).__mro__}
    if "transformers" in libraries and hasattr(given, "get_vocab"):
        from gptserve_model.formats.huggingface.tokenizer import convert_object  # It is slow to import.

        return with_own_ends(*convert_object(given, rows))
    if "tokenizers" in libraries and hasattr(given, "to_str"):
        return with_usual_ends(from_definition(given.to_str()))
    if "tiktoken" in libraries and hasattr(given, "special_tokens_set"):
        # tiktoken's own guide to extending an encoding reads these attributes.
        tokenizer = from_ranks(given._mergeable_ranks, given._pat_str, given._special_tokens)
        if difference := Functions(given.encode_ordinary, given.decode).difference_from(tokenizer):
            raise ModelError(f"this tiktoken encoding does something that gptserve does not: {difference}")
        return with_usual_ends(tokenizer)
    if "sentencepiece" in libraries and hasattr(given, "serialized_model_proto"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.model")
            path.write_bytes(given.serialized_model_proto())
            return with_usual_ends(Tokenizer(convert_sentencepiece(path)))
    return None


def _from_functions(functions: Functions, rows: int) -> Vocabulary:
    """The first candidate that encodes and decodes as the functions do."""
    differences = []
    for vocabulary in _candidates(functions, rows):
        assert vocabulary.tokenizer
        if not (difference := functions.difference_from(vocabulary.tokenizer)):
            return vocabulary
        differences.append(difference)
    cause = differences[0] if differences else "decode([id]) does not give a distinct string for each id"
    raise ModelError(
        f"its rules cannot be read from encode and decode: {cause}. "
        "Give the tokenizer object behind them, or leave it out to work with token ids"
    )


def _candidates(functions: Functions, rows: int) -> Iterator[Vocabulary]:
    """A library's object that the functions call, then what each id decodes to, and then plain bytes."""
    for value in _reached_by(functions.encode):
        with suppress(GptserveError):
            if vocabulary := _from_library(value, rows):
                yield vocabulary
    texts = functions.texts(rows)
    with suppress(GptserveError):
        if tokens := as_tokens(texts):
            yield with_usual_ends(from_tokens(tokens))
    if rows >= 256 and texts.get(ord("a")) == "a":
        yield with_usual_ends(from_ranks({bytes([byte]): byte for byte in range(256)}, None, {}))


def _reached_by(function: Any) -> list[Any]:
    """The object of a method and its attributes, or the variables that a function names."""
    if (owner := getattr(function, "__self__", None)) is not None:
        return [owner, *getattr(owner, "__dict__", {}).values()]
    with suppress(TypeError, ValueError):  # It is not written in Python, or a variable has no value.
        variables = inspect.getclosurevars(function)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    return []
