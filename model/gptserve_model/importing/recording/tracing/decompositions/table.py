"""A table of decompositions."""

from collections.abc import Callable
from typing import Any, TypeVar

Decomposition = Callable[..., Any]
F = TypeVar("F", bound=Decomposition)


class Table(dict[str, Decomposition]):
    """Decompositions by the names of the operations that they stand for."""

    def of(self, *names: str) -> Callable[[F], F]:
        def enter(function: F) -> F:
            self.update(dict.fromkeys(names, function))
            return function

        return enter
