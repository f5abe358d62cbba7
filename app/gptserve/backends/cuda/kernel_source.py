"""Writes the source of a kernel line by line, and hands it to Triton.

The source holds only numbers and names of our own. Tensors are arguments, numbered as they are first used,
so layers that differ only in their tensors have the same source and share one compiled kernel.
"""

import hashlib
import linecache
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import triton.language as tl
from torch import Tensor

from gptserve.backends.cuda import functions
from gptserve.backends.cuda.language import shared_kernel, slot_of

NAME = "row_program"
STEP_TABLES = ("specs", "tokens", "positions", "row_blocks", "lists")


class KernelSource:
    """A kernel that is being written. Its arguments are `count`, the STEP_TABLES and then `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._lines: list[str] = []
        self._numbers = count()
        self._known: ChainMap[str, str] = ChainMap()  # Each open loop has a map of expressions to variables.

    def argument(self, tensor: Tensor) -> str:
        """The name of a pointer to the tensor."""
        names = (name for name, other in self.tensors.items() if other is tensor)
        name = next(names, f"tensor{len(self.tensors)}")
        self.tensors[name] = tensor
        return name

    def line(self, statement: str) -> None:
        self._lines.append("    " * len(self._known.maps) + statement)

    def variable(self, initial: str) -> str:
        """A new variable, which later lines may change."""
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {initial}")
        return name

    def let(self, expression: str) -> str:
        """A name for the expression's value. One that is still in scope is not computed again."""
        if expression not in self._known:
            self._known[expression] = self.variable(expression)
        return self._known[expression]

    @contextmanager
    def loop(self, start: int | str, stop: int, step: int | str) -> Iterator[str]:
        name = f"i{next(self._numbers)}"
        self.line(f"for {name} in range({start}, {stop:d}, {step}):")
        self._known = self._known.new_child()
        yield name
        self._known = self._known.parents

    def text(self, *more_arguments: str) -> str:
        arguments = ", ".join(["count", *STEP_TABLES, *self.tensors, *more_arguments])
        return "\n".join([f"def {NAME}({arguments}):", *self._lines, ""])


@cache
def kernel_from(text: str) -> Any:
    """Triton reads a kernel's source through `inspect`, which finds it in `linecache` and needs no file."""
    filename = f"<{NAME} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "functions": functions, "slot_of": slot_of}
    exec(compile(text, filename, "exec"), scope)
    return shared_kernel(scope[NAME])
