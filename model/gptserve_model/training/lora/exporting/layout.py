"""peft's names and shapes for the changes to a module's parameters, and the config that goes with them."""

import re
from collections.abc import Collection
from typing import Any

from gptserve_model.errors import ModelError
from gptserve_model.training.lora.exporting.changes import Change
from gptserve_model.weights import Weights

PREFIX = "base_model.model"
WRAPPED = "base_layer"  # peft puts a wrapper in a module's place, and the module under this name in it.
# peft goes by this to make up for faults of older releases, as in the scale of attention's out_proj.
PEFT_VERSION = "0.22.0"


class PeftLayout:
    """Collects targets. Each change is given as peft sees it, with `left` as lora_B and `right` as lora_A."""

    def __init__(self, rank: int, scale: float) -> None:
        self._rank, self._scale = rank, scale
        self._modules: list[str] = []
        self._parameters: list[str] = []
        self._ranks: dict[str, int] = {}
        self._wrappers: dict[str, list[Change]] = {}  # Each module's are listed from the innermost.
        self._fan_in_fan_out = False

    def add_linear(self, module: str, change: Change) -> None:
        """An `nn.Linear`."""
        self._modules.append(module)
        self._wrap(module, module, change)

    def add_conv1d(self, module: str, change: Change) -> None:
        """transformers' `Conv1D`, which is a linear layer that is stored as [inputs, outputs]."""
        self._fan_in_fan_out = True
        self.add_linear(module, change.swapped())

    def add_attention(self, module: str, inward: Change, outward: Change) -> None:
        """An `nn.MultiheadAttention`. peft adapts both of its matrices, at one rank."""
        rank = max(inward.rank, outward.rank)
        self.add_linear(module, inward.padded(rank))
        self._wrappers[f"{module}.{WRAPPED}.out_proj"] = [outward.padded(rank)]

    def add_parameter(self, name: str, change: Change) -> None:
        """A parameter of any module. Those of one module must come in the order that it has them in."""
        module, _, own_name = name.rpartition(".")
        if not module or own_name.isdigit():
            where = "a list of parameters" if module else "the outermost module"
            raise ModelError(f"peft cannot adapt {name!r}, which is in {where} and not in a layer of its own")
        self._parameters.append(name)
        self._wrap(module, name, change)

    def _wrap(self, module: str, target: str, change: Change) -> None:
        self._wrappers.setdefault(module, []).append(change)
        if change.rank != self._rank:
            self._ranks[f"^{re.escape(target)}"] = change.rank

    def tensors(self) -> Weights:
        """The contents of adapter_model.safetensors."""
        for name in self._parameters:
            within = name.rpartition(".")[0] + "."
            if inner := next((module for module in self._wrappers if module.startswith(within)), None):
                raise ModelError(f"peft cannot adapt both {name!r} and {inner!r}, a module beside it")
        tensors: Weights = {}
        for module, changes in self._wrappers.items():
            for depth, change in enumerate(reversed(changes)):
                key = ".".join([PREFIX, module, *[WRAPPED] * depth])
                a, b = change.right, change.left
                if change.is_stack:  # These become [stack * rank, columns] and [rows, rank * stack].
                    a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
                tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
        return tensors

    def config(self, all_modules: Collection[str]) -> dict[str, Any]:
        """What adapter_config.json says of the targets. `all_modules` is empty if they are not known."""
        return {
            "peft_type": "LORA",
            "peft_version": PEFT_VERSION,
            "r": self._rank,
            "lora_alpha": self._alpha(self._rank),
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": self._fan_in_fan_out,
            "inference_mode": True,
            "target_modules": self._target_modules(all_modules),
            "rank_pattern": self._ranks,
            "alpha_pattern": {pattern: self._alpha(rank) for pattern, rank in self._ranks.items()},
        } | ({"target_parameters": self._parameters} if self._parameters else {})  # Older peft lacks this.

    def _alpha(self, rank: int) -> float:
        """Other programs that read adapters expect a whole number, so it is written as one where it is."""
        alpha = float(f"{self._scale * rank:.12g}")
        return int(alpha) if alpha.is_integer() else alpha

    def _target_modules(self, all_modules: Collection[str]) -> list[str]:
        """The usual short names, such as q_proj, if they pick the same modules."""
        short = {name.rpartition(".")[2] for name in self._modules}
        picked = {name for name in all_modules if name.rpartition(".")[2] in short}
        # Beside experts, peft would take gate_proj and up_proj for their old names, and double the rank.
        return sorted(short) if picked == set(self._modules) and not self._parameters else self._modules
