"""Serve a GPT you trained yourself."""

from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gptserve.library import LanguageModel

__all__ = ["load"]


def load(model: str | PathLike[str] | None = None, **settings: Any) -> "LanguageModel":
    """Load and warm a checkpoint, a Hugging Face folder or hub name, or by default the bundled model.

    `settings` are the options of `gptserve serve` that say how a model is run, such as `dtype` and
    `speculation`; and for a checkpoint that other code saved, those of `gptserve import`, such as `source`.
    """
    from gptserve.library import LanguageModel  # It is imported late, so that the command line starts fast.

    return LanguageModel(model, **settings)
