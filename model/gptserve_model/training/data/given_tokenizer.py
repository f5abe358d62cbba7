"""A tokenizer that a run does not make itself: that of its model, or the one that --tokenizer names."""

from dataclasses import dataclass
from pathlib import Path

from gptserve_model.config import GenerationDefaults, SamplingDefaults
from gptserve_model.errors import ModelError
from gptserve_model.importing.vocabularies import COMPANIONS, open_vocabulary
from gptserve_model.info import ModelInfo
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.settings import TrainSettings

FOLDER_PATTERNS = ("*.json", "*.model", "*.jinja", "merges.txt", "vocab.txt")


@dataclass(frozen=True)
class GivenTokenizer:
    """An existing tokenizer, with how its texts begin and end."""

    tokenizer: Tokenizer
    defaults: GenerationDefaults
    separator: str  # This goes between documents.
    opening: tuple[int, ...]  # These ids go before the first document.


def given_tokenizer(settings: TrainSettings, base: ModelInfo | None) -> GivenTokenizer | None:
    """The tokenizer of `base`, or else the one that the settings name, if they name any."""
    if base and base.tokenizer:
        tokenizer, defaults = base.tokenizer, base.defaults
    elif settings.named_tokenizer:
        tokenizer, defaults = _open(settings.named_tokenizer)
    else:
        return None
    ends = defaults.eos_ids[:1]
    separator = tokenizer.label(ends[0]) if ends else "\n"
    # A prompt begins with BOS if the tokenizer adds one, and so must a document. Runs that fine-tune with
    # the split at the end have never had it, and they must resume to the same tokens.
    opening = () if settings.init and settings.split == "last" else tuple(tokenizer.encode(""))
    separator += "".join(tokenizer.label(id_) for id_ in opening if id_ not in ends)
    return GivenTokenizer(tokenizer, defaults, separator, opening)


def tokenizer_files(name: str) -> list[Path]:
    """The files on this machine that the tokenizer `name` may be read from."""
    path = Path(name).expanduser()
    folder = path.parent if path.name in COMPANIONS else path
    if not folder.is_dir():
        return [path]
    return [file for pattern in FOLDER_PATTERNS for file in folder.glob(pattern)]


def _open(name: str) -> tuple[Tokenizer, GenerationDefaults]:
    try:
        vocabulary = open_vocabulary(name)
    except (ModelError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(
            f"--tokenizer {name}: {cause}. It takes char, bpe, a tokenizer's file or folder, or a hub name"
        ) from None
    assert vocabulary.tokenizer
    # Advice on sampling is for the model that the tokenizer came with.
    return vocabulary.tokenizer, vocabulary.defaults.model_copy(update={"sampling": SamplingDefaults()})
