"""Compares a module's tensors with a checkpoint's, key by key as `load_state_dict` does, and loads them."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

# A search must not drop a layer to be rid of its wrong shapes, and a class may resize its own buffers.
ABSENCE_COST, BUFFER_COST = 10, 0.01


@dataclass
class Misfit:
    """How a module differs from a checkpoint."""

    cost: float = 0.0
    problems: list[str] = field(default_factory=list)  # These forbid loading, which a buffer never does.
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # Each pair is the module's and saved.
    has_absences: bool = False
    shared_keys: int = 0

    def add_absence(self, problem: str) -> None:
        self.cost += ABSENCE_COST
        self.problems.append(problem)
        self.has_absences = True


def misfit_of(module: nn.Module, tensors: dict[str, Tensor]) -> Misfit:
    own = {name: t for name, t in module.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    saved, outside = _under_prefix(own, tensors)
    misfit = Misfit(shared_keys=len(saved.keys() & own.keys()))
    first_saved: dict[int, Tensor] = {}
    for name, tensor in own.items():
        if name not in saved:
            continue
        is_parameter, theirs = isinstance(tensor, nn.Parameter), saved[name]
        if theirs.shape != tensor.shape:
            pairs = [pair for pair in zip(tensor.shape, theirs.shape, strict=False) if pair[0] != pair[1]]
            misfit.sizes.update(pairs)
            misfit.cost += max(1, len(pairs)) * (1 if is_parameter else BUFFER_COST)
            if is_parameter:
                shapes = f"{list(tensor.shape)} in the class and {list(theirs.shape)} in the checkpoint"
                misfit.problems.append(f"{name} is {shapes}")
        tied = first_saved.setdefault(id(tensor), theirs)
        if is_parameter and tied.data_ptr() != theirs.data_ptr() and not torch.equal(tied, theirs):
            misfit.add_absence(f"the class ties {name} to a tensor that differs from it in the checkpoint")
    for name, parameter in module.named_parameters():
        if id(parameter) not in first_saved:
            misfit.add_absence(f"the checkpoint has no {name}")
    # An earlier version of the class may have saved a buffer that it now computes.
    buffers = {f"{at}.{name}".lstrip(".") for at, part in module.named_modules() for name in part._buffers}
    for name, tensor in (saved | outside).items():
        if (name in outside or name not in own) and name not in buffers and _may_be_learned(tensor):
            misfit.add_absence(f"the class has no place for {name}")
    return misfit


def load_into(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Parameters become float32 first. Buffers keep their dtype, which some classes assert."""
    for parameter in module.parameters():
        parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data
    own = {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor)}
    saved, _ = _under_prefix(own, tensors)
    fitting = {name: t for name, t in saved.items() if name in own and t.shape == own[name].shape}
    module.load_state_dict(fitting, strict=False)
    return module.eval()


def _under_prefix(
    own: dict[str, Tensor], tensors: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The module's tensors and the rest, since the checkpoint may be of a wrapper around the module."""
    prefixes = Counter[str]()
    for key in tensors:
        starts = [0, *(place + 1 for place, character in enumerate(key) if character == ".")]
        prefixes.update(key[:start] for start in starts if key[start:] in own)
    prefix = max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)), default="")
    inside = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    return inside, {key: t for key, t in tensors.items() if not key.startswith(prefix)}


def _may_be_learned(tensor: Tensor) -> bool:
    """Indices, counters, masks and empty caches are not. A vector of zeros or ones may be a parameter."""
    if not tensor.is_floating_point():
        return False
    flat = tensor.flatten()[:: max(1, math.isqrt(tensor.numel()) // 7)].float()
    is_mask = ((flat == 0) | (flat == 1) | (flat <= -1e4)).all()
    return tensor.ndim == 1 or not is_mask
