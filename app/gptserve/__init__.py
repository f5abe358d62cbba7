"""Serve a GPT you trained yourself."""

from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gptserve.library import LanguageModel

__all__ = ["load"]


def load(model: str | PathLike[str] | None = None, **settings: Any) -> "LanguageModel":
    """Load and warm a checkpoint, a Hugging Face folder or hub name, or by default the bundled model.

    `settings` are `device`, `dtype`, `backend`, `threads`, `max_batch` and `kv_memory`; and for a
    checkpoint that other code saved, the options of `gptserve import`, such as `source` and `chars`.
    """
    from gptserve.library import LanguageModel  # late, so that the command line starts fast

    return LanguageModel(model, **settings)
