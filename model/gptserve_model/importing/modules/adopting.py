"""Makes a `LanguageModule` of a user's live module, which is left as it was found."""

import torch
from torch import nn

from gptserve_model.importing.modules.calling import Call
from gptserve_model.importing.modules.conventions import CannotCall, Found, find_convention
from gptserve_model.importing.modules.stand_in import Copier, SharedWrite, WriteGuard
from gptserve_model.language_module import LanguageModule


def language_module(module: nn.Module, context: int, call: Call | None = None) -> LanguageModule:
    """A float32 stand-in on the CPU, in eval mode, that is known to be causal. Raises `ModelError` if not.

    It shares the parameters that are float32 and on the CPU already, so it sees any later training.
    """
    with torch.random.fork_rng(devices=[]):
        try:
            found = _find(module, context, call, share=True)
        except SharedWrite:
            found = _find(module, context, call, share=False)
    caller = found.caller
    last = caller.last if caller.convention.reading == "last" else None
    return LanguageModule(caller.module, caller, found.vocab_size, context, last)


def _find(module: nn.Module, context: int, call: Call | None, *, share: bool) -> Found:
    """Buffers follow the parameters to float32 if the whole module was converted, and else keep their dtype.

    Their values are the same either way, but a class may assert the one or multiply by the other.
    """
    was_converted = all(parameter.dtype != torch.float32 for parameter in module.parameters())
    errors = []
    for convert_buffers in (was_converted, not was_converted):
        copier = Copier(share=share, convert_buffers=convert_buffers)
        stand_in = copier.copy(module)
        try:
            with WriteGuard(copier.shared):
                stand_in.eval()
                return find_convention(stand_in, context, call)
        except CannotCall as error:
            errors.append(error)
    raise errors[0]
