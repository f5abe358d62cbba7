"""Makes a `LanguageModule` of a user's live module, which is left as it was found."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.importing.modules.calling import Call, is_from_transformers
from gptserve_model.importing.modules.context import check_context, shown_context
from gptserve_model.importing.modules.conventions import CannotCall, find_convention
from gptserve_model.importing.modules.stand_in import Copier, SharedWrite, WriteGuard
from gptserve_model.language_module import LanguageModule


def language_module(
    module: nn.Module, context: int | None = None, call: Call | None = None
) -> LanguageModule:
    """A float32 stand-in on the CPU, in eval mode, that is known to be causal. Raises `ModelError` if not.

    It shares the parameters that are float32 and on the CPU already, so it sees any later training.
    The context may be left out if the module proves it.
    """
    with torch.random.fork_rng(devices=[]):
        try:
            return _adopt(module, context, call, share=True)
        except SharedWrite:
            return _adopt(module, context, call, share=False)


def _adopt(module: nn.Module, context: int | None, call: Call | None, *, share: bool) -> LanguageModule:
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
                _leave_flash_attention(stand_in)
                _shorten_embeddings(stand_in)
                length = context or shown_context(stand_in, call)
                found = find_convention(stand_in, length, call)
                check_context(found, length)
        except CannotCall as error:
            errors.append(error)
        else:
            return found.language_module(length)
    raise errors[0]


def _shorten_embeddings(stand_in: nn.Module) -> None:
    """`max_norm` shortens a row when it is first read, so a tied head would depend on earlier calls."""
    for part in stand_in.modules():
        if isinstance(part, nn.Embedding) and part.max_norm is not None:
            every_id = torch.arange(part.num_embeddings, device="cpu")
            F.embedding(every_id, part.weight, max_norm=part.max_norm, norm_type=part.norm_type)


def _leave_flash_attention(stand_in: Any) -> None:
    """transformers' flash kernels need a GPU and 16 bits. Its plain attention computes the same."""
    if is_from_transformers(stand_in) and "flash" in str(stand_in.config._attn_implementation):
        stand_in.config._attn_implementation = "eager"
