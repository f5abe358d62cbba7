"""Finds the submodule in which a module first computes something that its graph does not."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gptserve_model.graph.graph import Graph
from gptserve_model.importing.recording.checking.following import FollowingInterpreter
from gptserve_model.importing.recording.checking.observing import ObservedRun, exact_products
from gptserve_model.importing.recording.checking.widening import tensors_in
from gptserve_model.language_module import LanguageModule
from gptserve_model.weights import Weights

# Rounding grows a little from one submodule to the next, and a fault makes the difference jump.
JUMP = 10
FLOAT32_ROUNDING = 2e-7


@dataclass
class _KeepingInterpreter(FollowingInterpreter):
    """Keeps every node's value at one token, listed by width."""

    token: tuple[int, int] = (0, 0)
    kept: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def _compute(self, index: int) -> Tensor:
        value = super()._compute(index)
        self.kept[value.shape[-1]].append(
            self._for_each_token(value)[self.token].to(torch.float32, copy=True)
        )
        return value


def first_difference(
    lm: LanguageModule, graph: Graph, weights: Weights, tokens: Tensor, row: int, position: int
) -> str | None:
    """Each value that enters or leaves a submodule at this token should be the value of some node."""
    with torch.no_grad(), exact_products():
        run = ObservedRun(lm, tokens)
        crossings = _crossings(lm, run, tokens.shape, (row, position))
        interpreter = _KeepingInterpreter(
            graph, weights, tokens[:, : position + 1], rankings=run.rankings, module_shape=tokens.shape,
            token=(row, position),
        )  # fmt: skip
        interpreter.run([graph.hidden])
    nodes = {width: torch.stack(values) for width, values in interpreter.kept.items()}
    rounding = FLOAT32_ROUNDING
    for name, value in crossings:
        if len(value) in nodes and value.any():
            distances = (nodes[len(value)] - value).norm(dim=-1).nan_to_num(torch.inf)
            difference = (distances.min() / value.norm()).item()
            if difference > JUMP * rounding:
                return _describe(name, lm.module.get_submodule(name))
            rounding = max(rounding, difference)
    return None


def _crossings(
    lm: LanguageModule, run: ObservedRun, shape: torch.Size, token: tuple[int, int]
) -> list[tuple[str, Tensor]]:
    """The values that pass between submodules, in order, each with the submodule that computed it."""
    crossings: list[tuple[str, Tensor]] = []
    running = [""]

    def note(values: Any) -> None:
        x = next(iter(tensors_in(values)), None)
        if x is not None and x.is_floating_point() and x.shape[:-1] == shape and run.depends_on_tokens(x):
            with _disable_current_modes():
                crossings.append((running[-1], run.widening.exact(x)[token].to(torch.float32, copy=True)))

    def enter(name: str, module: nn.Module, args: Any) -> None:
        note(args)
        running.append(name)

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        note(result)
        running.pop()

    with ExitStack() as hooks:
        for name, module in lm.module.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # A scripted module takes no hooks.
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
        run.logits()
    return crossings


def _describe(name: str, module: nn.Module) -> str:
    method = f"{type(module).__name__}.forward"
    code = getattr(unwrap(type(module).forward), "__code__", None)
    if code and not type(module).__module__.startswith("torch."):
        method += f" at {code.co_filename}:{code.co_firstlineno}"
    return f"{name} ({method})" if name else method
