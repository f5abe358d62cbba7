"""Text files as token ids, split for training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gptserve_model.errors import TextError
from gptserve_model.tokenizer import END_OF_TEXT, Tokenizer

TEXT_SUFFIXES = (".txt", ".md")


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a BOM, with its line endings as LF."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    return text


def find_texts(sources: Sequence[Path]) -> list[Path]:
    """Each file that is named, and the text files anywhere under each folder."""
    files = []
    for source in sources:
        found = [source]
        if source.is_dir():
            found = sorted(p for p in source.rglob("*") if p.suffix.lower() in TEXT_SUFFIXES and p.is_file())
        if not found:
            raise TextError(f"{source} holds no {' or '.join(TEXT_SUFFIXES)} file")
        files += found
    return files


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    eos_id: int
    training: Tensor
    validation: Tensor  # the last tenth

    @classmethod
    def read(cls, sources: Sequence[Path], context: int) -> "Corpus":
        texts = [read_text(file) for file in find_texts(sources)]
        tokenizer = Tokenizer.from_characters(*texts)
        eos_id = tokenizer.id_of(END_OF_TEXT)
        assert eos_id is not None
        ids = torch.cat([torch.tensor([*tokenizer.encode(text), eos_id]) for text in texts])[:-1]
        split = len(ids) * 9 // 10
        if split <= context or len(ids) - split < 2:
            names = ", ".join(map(str, sources))
            raise TextError(
                f"{names}: {len(ids)} characters are too few for a context of {context}; "
                "add text or lower --context"
            )
        return cls(tokenizer, eos_id, ids[:split], ids[split:])

    def sample(self, batch: int, context: int) -> Tensor:
        """[batch, context + 1] tokens from random places: the inputs, and one more for the targets."""
        starts = torch.randint(len(self.training) - context, (batch, 1))
        return self.training[starts + torch.arange(context + 1)]
