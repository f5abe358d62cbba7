"""The conditions under which the recorder calls a module, both to trace it and to check it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gptserve_model.importing.recording.flex import plain_flex_attention


@contextmanager
def left_as_found(module: nn.Module) -> Iterator[None]:
    """Undo what the forward pass stores on the module, such as a cache of angles."""
    holders: list[Any] = [vars(part) for part in module.modules()]
    holders += [
        held for attributes in holders for held in attributes.values() if isinstance(held, dict | list)
    ]
    saved = [list(holder) if isinstance(holder, list) else dict(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, contents in zip(holders, saved, strict=True):
            _restore(holder, contents)


def _restore(holder: Any, contents: list[Any] | dict[Any, Any]) -> None:
    """Only what changed is written, since some containers, such as frozen configs, allow no writing."""
    if isinstance(contents, list):
        if list(map(id, holder)) != list(map(id, contents)):
            holder[:] = contents
        return
    for key in holder.keys() - contents.keys():
        del holder[key]
    for key, held in contents.items():
        if key not in holder or holder[key] is not held:
            holder[key] = held


@contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off what would hide the operations: fused encoder layers and compiled functions."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(plain_flex_attention())
        yield
