"""What a checkpoint says about the class that wrote it: its stored settings, and the sizes of its tensors."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from gptserve_model.formats.torch_files import Inert, Saved
from gptserve_model.importing.inferring.names import meaning


def stored_settings(saved: Saved) -> dict[str, Any]:
    """Values by their own name, dtypes and nested dicts too.

    A name that has two values is left out, unless the model's config has one of them.
    """
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in saved.extras.items():
        if _is_data(value):
            found[path.rpartition(".")[2]][repr(value)] = value
    agreed = {name: next(iter(values.values())) for name, values in found.items() if len(values) == 1}
    return agreed | {
        name: value for name, value in stored_config(saved).items() if name in found and _is_data(value)
    }


def stored_config(saved: Saved) -> dict[str, Any]:
    """The stored dict or object that is most like a model's settings. It is empty if there is none."""
    holders = [vars(value) if isinstance(value, Inert) else value for value in saved.extras.values()]
    configs = [holder for holder in holders if isinstance(holder, dict) and describes_a_model(holder)]
    return max(configs, key=lambda config: (_sizes_named(config), -len(config)), default={})


def describes_a_model(holder: dict[Any, Any]) -> bool:
    return _sizes_named(holder) >= 2


def _sizes_named(holder: dict[Any, Any]) -> int:
    return len({meaning(key) for key in holder if isinstance(key, str)} & {"width", "layers", "heads"})


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return not isinstance(value, Inert | Tensor) and not callable(value)


@dataclass(frozen=True)
class Sizes:
    """First guesses at a model's sizes. A wrong one only makes the search for the right ones longer."""

    tensors: dict[str, Tensor]

    @cached_property
    def width(self) -> int:
        """The size that the most tensors have."""
        counts = Counter(size for tensor in self.tensors.values() for size in set(tensor.shape) if size > 1)
        return counts.most_common(1)[0][0]

    @cached_property
    def vocab_size(self) -> int:
        """The rows of the first matrix, which is mostly the embedding."""
        return next(len(tensor) for tensor in self.tensors.values() if tensor.ndim >= 2)

    @cached_property
    def list_lengths(self) -> list[int]:
        """The lengths of the numbered lists of modules, such as layers and experts, outermost first."""
        lengths: dict[str, int] = {}
        for key in self.tensors:
            parts = key.split(".")
            for place, part in enumerate(parts):
                if part.isdecimal():
                    holder = ".".join(parts[:place])
                    lengths[holder] = max(lengths.get(holder, 0), int(part) + 1)
        return list(dict.fromkeys(lengths[holder] for holder in sorted(lengths, key=len)))

    @cached_property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())
