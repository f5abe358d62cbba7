"""Receives each of torch's operations during the forward pass, and notes it on the tape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions import decomposed
from gptserve_model.importing.recording.tracing.evaluation import SMALL
from gptserve_model.importing.recording.tracing.formulas import FORMULAS
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Tape
from gptserve_model.importing.recording.tracing.values import Site, Unsupported, mapped

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
NEEDS_ELEMENTS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
KEPT_WHOLE = ("isfinite", "square")  # torch would split these, and they are simpler as they are.
RECURRENCE = "it is a recurrence: each token's state is computed from the one before"
RUNNING_TOTAL = "it accumulates over tokens"
REASONS = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), RECURRENCE),
    **dict.fromkeys(("cumprod", "cummax", "cummin", "logcumsumexp"), RUNNING_TOTAL),
}


class Dispatcher(TorchDispatchMode):
    """While it is active, nothing is computed unless Python asks for a number or a shape needs one."""

    def __init__(self, tape: Tape, most_calls: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape
        self._calls_left = most_calls
        self._depth = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes longer than a small trace.

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if self._depth == 0:
            self._tape.site = Site.here(name)
            self._calls_left -= 1
        self._depth += 1
        try:
            if self._calls_left < 0:
                raise Unsupported("it is in a loop over the tokens, as a recurrence is")
            return self._dispatch(op, name, args, kwargs or {})
        except Unsupported as reason:
            raise self._tape.site.refusal(reason) from None
        finally:
            self._depth -= 1

    def _dispatch(self, op: OpOverload, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.startswith("_assert"):
            return None
        # `numpy()` detaches a real tensor and then reads its memory, so the result must be real too.
        if op.namespace == "profiler" or (name == "detach" and not isinstance(args[0], LazyTensor)):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return self._in_place(op, name, args, kwargs)
        tensors: list[Tensor] = []
        mapped(Tensor, tensors.append, (args, kwargs))
        constant = all(self._tape.source(tensor).constant for tensor in tensors)
        cheap = constant and all(tensor.numel() <= SMALL for tensor in tensors)
        if name in REASONS and not constant:
            return self._opaque(op, args, kwargs, tensors, REASONS[name])
        with self:
            result = decomposed(self._tape, name, args, kwargs, cheap)
            if result is NotImplemented and name not in KEPT_WHOLE and _is_composite(op):
                # `op.decompose` would prefer rewrites in Python, which import sympy.
                result = op._op_dk(COMPOSITE, *args, **kwargs)
        if result is not NotImplemented:
            return result
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self._opaque(op, args, kwargs, tensors, "it draws random numbers")
        if op.is_view and not name.startswith("view_as"):
            return self._view(op, name, args, kwargs)
        if not constant and any(tensor.is_complex() for tensor in tensors):
            return self._opaque(op, args, kwargs, tensors, "complex numbers can only be multiplied")
        if (constant and not tensors) or NEEDS_ELEMENTS.intersection(op.tags):
            return self._tape.run(op, *args, **kwargs)
        if name in FORMULAS or (torch.Tag.pointwise in op.tags and len(op._schema.returns) == 1):
            return self._pointwise(op, args, kwargs, tensors)
        if constant:
            return self._tape.run(op, *args, **kwargs)
        return self._opaque(op, args, kwargs, tensors, None)

    def _view(self, op: OpOverload, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        base = self._tape.lazy(args[0])
        if name == "view" and isinstance(args[1], torch.dtype):
            return self._opaque(op, args, kwargs, [base], None)
        try:
            views = op(_meta(base), *args[1:], **kwargs)
        except RuntimeError:
            if name != "view" or base.is_contiguous():
                raise
            # Results here are always row-major, where torch's may keep an order that allows this view.
            with self:
                return base.contiguous().view(args[1])

        def alias(view: Tensor) -> Tensor:
            return LazyTensor.over(
                base.cell, view.shape, view.stride(), int(view.storage_offset()), view.dtype
            )

        aliases = mapped(Tensor, alias, views)
        return list(aliases) if isinstance(aliases, tuple) else aliases

    def _pointwise(self, op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Tensor:
        shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in tensors))
        few, named = mapped(Tensor, lambda x: torch.ones((1,) * x.ndim, dtype=x.dtype), (args, kwargs))
        return self._tape.call(op, shape, op(*few, **named).dtype, *args, kwargs=kwargs, pointwise=True)

    def _in_place(self, op: OpOverload, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "set_":
            return self._pointed_at(op, *args)
        if torch.Tag.inplace_view in op.tags:
            with torch._C._DisableTorchDispatch():
                return op(*args, **kwargs)
        outputs = [argument.name for argument in op._schema.arguments if argument.is_out]
        targets = [kwargs[output] for output in outputs] or [args[0]]
        named = {key: item for key, item in kwargs.items() if key not in outputs}
        # The operators `|=` and `&=` arrive as `__ior__` and `__iand__`.
        plain = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
        function = getattr(getattr(torch.ops, op.namespace), plain, None)
        if function is None or (plain == name and not outputs):
            raise Unsupported("it changes a tensor in place, in a way that is not known")
        with self:
            results = function(*args, **named)
            for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
                self._tape.write(target, result.to(target.dtype).expand(target.shape))
        return tuple(targets) if len(targets) > 1 else targets[0]

    def _pointed_at(self, op: OpOverload, target: Tensor, *given: Any) -> Tensor:
        """`target.set_(other)` makes the target another view of the other's elements."""
        if not isinstance(target, LazyTensor) or len(given) != 1 or not isinstance(given[0], Tensor):
            raise Unsupported("it gives a tensor other memory, in a way that is not known")
        other = self._tape.lazy(given[0])
        with torch._C._DisableTorchDispatch():
            op(target, other)
        target.cell = other.cell
        return target

    def _opaque(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], reason: str | None
    ) -> Any:
        """The results of an operation that no graph has. With no reason against it, it can be evaluated."""
        shapes, named = mapped(Tensor, _meta, (args, kwargs))
        try:
            results = op(*shapes, **(named | {"device": "meta"} if "device" in named else named))
        except (NotImplementedError, RuntimeError):
            raise Unsupported(reason or "a graph has no such operation") from None
        if reason is None and isinstance(results, Tensor):
            return self._tape.call(op, results.shape, results.dtype, *args, kwargs=kwargs)
        reason = reason or "a graph has no such operation"
        return mapped(
            Tensor, lambda x: self._tape.call(primitives.unknown, x.shape, x.dtype, reason, *tensors), results
        )


def _is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE)


def _meta(tensor: Tensor) -> Tensor:
    """A tensor of the same geometry, on which torch works out that of a result."""
    elements = torch.empty(2**56, dtype=tensor.dtype, device="meta")
    return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
