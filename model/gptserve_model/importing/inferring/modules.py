"""Groups a foreign state dict into modules and layers, and sets aside what is not a weight."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gptserve_model.formats.torch_files import words

BIAS_WORDS = {"bias", "biases", "b", "beta", "shift", "offset"}
WEIGHT_WORDS = {"weight", "weights", "w", "kernel", "gamma", "scale", "gain", "g", "alpha", "a"}
CACHE_WORDS = {"freq", "freqs", "cos", "sin", "rope", "rotary", "theta", "masked", "ids", "cache", "cached"}

# Where a layer's number may be in a name: the first number, a number on its own, or nowhere.
LAYER_PATTERNS = [r"(\D*)(\d+)(.*)", r"((?:.*?\.)??)(\d+)(\..*)", r"(?!)"]
LONGEST_TURN = 6  # entries of one list in a layer: two norms, attention and three matrices of an MLP


@dataclass(frozen=True, eq=False)
class Module:
    """A weight with its bias. A bias on its own has no weight to go with, and stands as one."""

    name: str  # of the weight, in full
    words: tuple[str, ...]  # without the layer's own prefix, and without "weight"
    weight: Tensor
    bias: Tensor | None

    def says(self, *options: str) -> bool:
        return not set(options).isdisjoint(self.words)


def set_buffers_aside(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], int | None]:
    """The tensors that were learned, and the size of the causal mask if there is one."""
    learned, mask_size = {}, None
    for name, tensor in tensors.items():
        tensor = tensor.squeeze() if tensor.ndim > 2 else tensor
        if _is_causal_mask(tensor):
            mask_size = len(tensor)
        elif name.endswith(".weight") or (CACHE_WORDS.isdisjoint(words(name)) and not _counts(tensor)):
            learned[name] = tensor
    return learned, mask_size


def _counts(tensor: Tensor) -> bool:
    """Whether it holds indices or a counter. A square of integers is more likely a mask, which matters."""
    if tensor.ndim == 2 and len(tensor) == tensor.shape[1] > 1:
        return False
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.squeeze().ndim < 2 or tensor.dtype not in (torch.int8, torch.uint8)  # or is quantised
    row = tensor.squeeze()
    return row.ndim == 1 and len(row) > 2 and torch.equal(row, torch.arange(len(row)).to(row.dtype))


def _is_causal_mask(tensor: Tensor) -> bool:
    if (
        tensor.ndim != 2
        or tensor.shape[0] != tensor.shape[1]
        or len(tensor) < 2
        or tensor[0, 0] == tensor[0, 1]
    ):
        return False
    below = torch.ones(tensor.shape, dtype=torch.bool).tril()
    return torch.equal(tensor, torch.where(below, tensor[0, 0], tensor[0, 1]))


def join_sublayers(tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """If one list holds attention, MLP and perhaps norms in turn, renames each turn to be one layer."""
    parts = {name: match.groups() for name in tensors if (match := re.fullmatch(LAYER_PATTERNS[0], name))}
    if not parts:
        return None
    prefix = Counter(before for before, _, _ in parts.values()).most_common(1)[0][0]
    entries = defaultdict(set)
    for name, (before, number, after) in parts.items():
        if before == prefix:
            entries[int(number)].add((after, tensors[name].shape))
    numbers = sorted(entries)
    start, period, count = _longest_cycle([entries[number] for number in numbers])
    if period == 1:
        return None
    places = {number: divmod(index, period) for index, number in enumerate(numbers[start : start + count])}
    renamed = {
        name: "{}{}.{}{}".format(before, *places[int(number)], after)
        for name, (before, number, after) in parts.items()
        if before == prefix and int(number) in places
    }
    return {renamed.get(name, name): tensor for name, tensor in tensors.items()}


def _longest_cycle(items: Sequence[object]) -> tuple[int, int, int]:
    """The start, period and length of the longest stretch that repeats; or all of it, as one turn."""
    best = (0, len(items), 0)
    for period, start in itertools.product(range(1, LONGEST_TURN + 1), range(LONGEST_TURN)):
        turn, end = items[start : start + period], start + period
        while len(turn) == period and items[end : end + period] == turn:
            end += period
        if end - start > max(period, best[2]):
            best = (start, period, end - start)
    return best if best[2] else (0, len(items), len(items))


def split_layers(tensors: dict[str, Tensor], pattern: str) -> tuple[list[list[Module]], list[Module]]:
    """Each layer's modules, and the rest. A layer's tensor has a namesake in every other layer."""
    parts = {name: match.groups() for name in tensors if (match := re.fullmatch(pattern, name))}
    numbers = defaultdict(set)
    for before, number, after in parts.values():
        numbers[before, after].add(int(number))
    votes = Counter(
        (p[0], frozenset(numbers[p[0], p[2]])) for name, p in parts.items() if tensors[name].ndim >= 2
    )
    if not votes:
        return [], group(tensors, {name: name for name in tensors})
    (usual_prefix, layer_numbers), _ = votes.most_common(1)[0]
    inside = {
        name: (before, number, after)
        for name, (before, number, after) in parts.items()
        if numbers[before, after] == layer_numbers and (len(layer_numbers) > 1 or before == usual_prefix)
    }
    one_prefix = len({before for before, _, _ in inside.values()}) == 1  # or lists side by side
    layers = [
        group(
            tensors, {n: p[2] if one_prefix else p[0] + p[2] for n, p in inside.items() if int(p[1]) == layer}
        )
        for layer in sorted(layer_numbers)
    ]
    return layers, group(tensors, {name: name for name in tensors if name not in inside})


def group(tensors: dict[str, Tensor], short_names: dict[str, str]) -> list[Module]:
    """Pair each bias with the weight whose name is otherwise the same."""
    weights, biases = [], {}
    for name, short in short_names.items():
        path, _, last = short.rpartition(".")
        stem = (*words(path), *(word for word in words(last) if word not in BIAS_WORDS | WEIGHT_WORDS))
        if BIAS_WORDS.isdisjoint(words(last)) or stem in biases:
            weights.append((name, stem))
        else:
            biases[stem] = name
    modules = []
    for name, stem in weights:
        bias = biases.pop(stem, None)
        modules.append(Module(name, stem, tensors[name], tensors[bias].flatten() if bias else None))
    return modules + [Module(name, (*stem, "bias"), tensors[name], None) for stem, name in biases.items()]
