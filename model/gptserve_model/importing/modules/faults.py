"""Checks that a module can generate text: its logits follow from a row's own earlier tokens alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# These are changes in logits, relative to their spread. Float32 rounding stays under a tenth of the first.
# Another shape takes other kernels, and a class that casts to bfloat16 itself then differs by hundredths.
LEAK, RESHAPED_LEAK = 1e-4, 0.1

Logits = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Fault:
    """Why a module cannot generate text."""

    cause: str
    advice: str
    is_between_rows: bool = False
    cut: int = 0  # If it is not causal, the ids from here on changed the logits before.


def differs(a: Tensor, b: Tensor, tolerance: float = LEAK) -> bool:
    """Whether two sets of logits differ by more than rounding. Both may rule out the same ids."""
    if a.shape != b.shape or not torch.equal(finite := a.isfinite(), b.isfinite()):
        return True
    if not finite.all():
        a, b = a[finite], b[finite]
    return bool((a - b).abs().max() > tolerance * a.std())


def fault_of(logits_of: Logits, ids: Tensor, vocab_size: int) -> Fault | None:
    """The first fault that two rows of ids show."""
    logits = logits_of(ids).clone()
    if logits.isnan().any() or not logits.amax(-1).isfinite().all():
        return Fault("gives logits that are not numbers", "its training may have diverged")
    if differs(logits, logits_of(ids)):
        advice = "look for a dropout that ignores self.training, or for state that is kept between calls"
        return Fault("gives other logits each time, even in eval mode", advice)
    mixes, advice = "mixes the rows of a batch", "look for a missing batch_first"
    for row in range(2):  # Both ways, since a [time, batch] module mixes only downwards.
        changed = ids.clone()
        changed[1 - row] = (ids[1 - row] + 1) % vocab_size
        if differs(logits[row], logits_of(changed)[row]):
            return Fault(f"{mixes}: one row changed another's logits", advice, is_between_rows=True)
    if differs(logits, logits_of(ids.flip(0)).flip(0), RESHAPED_LEAK):
        return Fault(f"{mixes}: a row's logits depend on its place in the batch", advice)
    return lookahead_of(logits_of, ids, logits, vocab_size, _cuts(ids.shape[1]))


def lookahead_of(
    logits_of: Logits, ids: Tensor, logits: Tensor, vocab_size: int, cuts: Iterable[int]
) -> Fault | None:
    """The fault, if the logits before one of the cuts depend on the ids after it."""
    for cut in cuts:
        changed = ids.clone()
        changed[:, cut:] = (ids[:, cut:] + 1) % vocab_size
        if differs(logits[:, :cut], logits_of(changed)[:, :cut]):
            cause = "is not causal: changing later tokens changed earlier logits"
            return Fault(cause, "look for a missing mask", cut=cut)
    return None


def _cuts(length: int) -> Iterator[int]:
    """Neighbouring cuts share no divisor, so one falls inside a chunk of any size that is mixed."""
    return (cut for cut in dict.fromkeys((length // 2, length // 2 + 1, 1)) if 0 < cut < length)
