"""A torch module together with the way to get logits from it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class LanguageModule:
    """What the recorder records, and what the module backend calls."""

    module: nn.Module  # It is in eval mode, and its parameters and buffers have their author's names.
    logits: Callable[[Tensor], Tensor]  # It takes [batch, tokens] ids to [batch, tokens, vocabulary].
    vocab_size: int
    context: int
    # Only a module that gives one position at a time has this, and its `logits` take a pass for each token.
    last_logits: Callable[[Tensor], Tensor] | None = None  # It gives [batch, vocabulary].
