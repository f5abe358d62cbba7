"""Serve a GPT you trained yourself."""

from os import PathLike
from typing import TYPE_CHECKING, Any

# Each function imports what it needs when it is called, so that the command line starts fast.
if TYPE_CHECKING:
    from torch import nn

    from gptserve.api.server.background import BackgroundServer
    from gptserve.library import LanguageModel

__all__ = ["load", "save", "serve"]


def load(model: "nn.Module | str | PathLike[str] | None" = None, **settings: Any) -> "LanguageModel":
    """Load and warm a torch module, a checkpoint, a Hugging Face folder or hub name, or the bundled model.

    `settings` are the options of `gptserve serve` that say how a model is run, such as `dtype` and
    `speculation`. A checkpoint that other code saved also takes those of `gptserve import`, such as `source`.
    A module also takes `name`, and the keywords of `save`. It is left as it was found, and what is loaded
    does not change when it is trained further.
    """
    from gptserve.library import LanguageModel

    return LanguageModel(model, **settings)


def serve(
    model: "nn.Module | str | PathLike[str] | None" = None, *, block: bool = True, **settings: Any
) -> "BackgroundServer":
    """Serve over HTTP whatever `load` takes, or a folder of models, until Ctrl-C or SIGTERM.

    `settings` are those of `load`, and the options of `gptserve serve`, such as `port` and `api_key`.
    With `block=False` it returns as soon as the server is ready. The result has `url` and `close()`.
    """
    from gptserve.api.server.background import serve_from_python

    return serve_from_python(model, settings, block)


def save(module: "nn.Module", path: str | PathLike[str], **settings: Any) -> None:
    """Write a torch module as a checkpoint that is served without its code.

    `context` is the number of tokens that it was trained to see at once. `tokenizer` is a name, a list or
    dict of tokens, a tokenizer object or `(encode, decode)`. `call=lambda module, ids: ...` gives its logits
    if the usual conventions do not. `bos_id`, `eos_ids`, `chat_template` and `on_context_full` replace the
    tokenizer's defaults.

    Whatever fails, the state dict is left beside `path`, and the error gives the command that serves it.
    In a distributed run only rank 0 writes.
    """
    from gptserve_model.importing.modules.saving import save_module

    save_module(module, path, settings)
