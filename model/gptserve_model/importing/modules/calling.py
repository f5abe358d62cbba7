"""Calls an author's forward in a given convention, and picks the logits out of whatever it returns."""

import dataclasses
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.stand_in import CPU, UNCOMPILED

Call = Callable[[Any, Tensor], Any]
Layout = Literal["batch first", "time first", "one row", "flat"]
# Logits are what forward returns, what it gives its loss, or what it would return if it did not slice out
# the last position. Failing those, each position takes a pass of its own.
Reading = Literal["output", "loss", "shifted loss", "unsliced", "last"]
# Positions are given only if forward requires them, or always: in the ids' shape, or as one row for all.
Positions = Literal["if required", "like the ids", "one row"]

TARGETS = re.compile(r"(targets?|labels?|tgt|y|yb)(_(ids|seq|tokens))?")
POSITIONS = re.compile(r"(input_)?pos(itions?)?(_ids)?")
OFFSET = re.compile(r"start(_pos)?|offset")
MASK = re.compile(r"((src|tgt|trg|att|attn|attention|causal|look_ahead)_)?mask")
LAST_POSITION = (-1, [-1], slice(-1, None))
_STANCE_LOCK = threading.RLock()  # The stance is the whole process's, so two threads could leave it changed.


@dataclass(frozen=True)
class Mask:
    """A mask that the caller has to make: its values for seen and hidden tokens, and its dimensions."""

    seen: float
    hidden: float | None  # With None, it is a padding mask of the ids' shape, which hides nothing.
    dimensions: int = 2

    def for_ids(self, ids: Tensor, length: int) -> Tensor:
        if self.hidden is None:
            return torch.full(ids.shape, self.seen, device=ids.device)
        seen = torch.ones(length, length, dtype=torch.bool, device=ids.device).tril()
        return torch.where(seen, self.seen, self.hidden).view(*[1] * (self.dimensions - 2), length, length)


@dataclass(frozen=True)
class Convention:
    """How forward is called, and where its logits are."""

    layout: Layout = "batch first"
    reading: Reading = "output"
    targets: bool = False
    mask: Mask | None = None
    positions: Positions = "if required"
    length_multiple: int = 1  # The ids are padded on the right to a multiple of this.


class NoLogits(ModelError):
    """A forward pass that ran, and gave nothing with the shape of logits."""


class Caller:
    """A module as a function from [batch, tokens] ids to [batch, tokens, vocabulary] logits."""

    def __init__(self, module: nn.Module, convention: Convention, call: Call | None = None) -> None:
        self.module, self.convention, self._call = module, convention, call
        embeddings = [part for part in module.modules() if isinstance(part, nn.Embedding)]
        self._table_sizes = {embedding.num_embeddings for embedding in embeddings}
        self._widths = {embedding.embedding_dim for embedding in embeddings} - self._table_sizes
        self._device = next(module.parameters(), torch.empty(0, device="cpu")).device
        self._arguments = {} if call else arguments_of(module)
        self._has_cache = not call and _takes_use_cache(module)
        self._would_compile = _calls_compiled_code(module)

    def __call__(self, ids: Tensor) -> Tensor:
        if self.convention.reading == "last":
            return torch.stack([self.last(ids[:, : end + 1]) for end in range(ids.shape[1])], dim=1)
        length, convention = ids.shape[1], self.convention
        padding = -length % convention.length_multiple + (convention.reading == "shifted loss")
        return self._batch(F.pad(ids, (0, padding)))[:, :length] if padding else self._batch(ids)

    def last(self, ids: Tensor) -> Tensor:
        """The logits of the last position, as [batch, vocabulary]."""
        # A module may hand out the same buffer at every call.
        return (self._batch(ids) if self.convention.reading == "last" else self(ids))[:, -1].clone()

    def _batch(self, ids: Tensor) -> Tensor:
        if self.convention.layout in ("one row", "flat") and len(ids) > 1:
            return torch.cat([self._forward(row) for row in ids.split(1)])
        return self._forward(ids)

    def _forward(self, ids: Tensor) -> Tensor:
        layout, reading = self.convention.layout, self.convention.reading
        rows, length = ids.shape
        given = (ids.T if layout == "time first" else ids[0] if layout == "flat" else ids).contiguous()
        tokens = 1 if reading == "last" else length - (reading == "shifted loss")
        shape = (tokens, rows) if layout == "time first" else (rows, tokens)
        keywords = self._keywords(given, length)
        try:
            with (
                _without_compiling() if self._would_compile else nullcontext(),
                torch.no_grad(),
                nullcontext() if torch.get_default_device() == self._device else self._device,
                torch.autocast(self._device.type, enabled=False),
                _Interception(self._device, self.convention, shape),
            ):
                output = self._call(self.module, given) if self._call else self.module(given, **keywords)
        except _LossReached as reached:
            output = reached.logits
        else:
            if reading in ("loss", "shifted loss"):
                raise NoLogits("it computes no cross-entropy of all positions")
        logits = self._logits_in(output, shape)
        return (logits.transpose(0, 1) if layout == "time first" else logits).float()

    def _keywords(self, ids: Tensor, length: int) -> dict[str, Any]:
        convention = self.convention
        keywords: dict[str, Any] = {"use_cache": False} if self._has_cache else {}
        for name, is_required in self._arguments.items():
            if convention.targets and TARGETS.fullmatch(name):
                # They do not depend on the ids, and are not 0, which many losses ignore as padding.
                keywords[name] = torch.ones(ids.shape, dtype=torch.long, device=self._device)
            elif convention.mask and MASK.fullmatch(name):
                keywords[name] = convention.mask.for_ids(ids, length)
            elif (is_required or convention.positions != "if required") and POSITIONS.fullmatch(name):
                keywords[name] = self._positions(ids, length)
            elif is_required:
                keywords.setdefault(name, 0 if OFFSET.fullmatch(name) else None)
        return keywords

    def _positions(self, ids: Tensor, length: int) -> Tensor:
        positions = torch.arange(length, device=self._device)
        if self.convention.positions == "one row":
            return positions
        return (positions[:, None] if self.convention.layout == "time first" else positions).expand(ids.shape)

    def _logits_in(self, output: Any, shape: tuple[int, int]) -> Tensor:
        """The first that is as wide as an embedding is long, or else the first that is no hidden state."""
        tensors = list(_tensors_in(output))
        fitting = [t for t in tensors if _holds_rows(t, shape) and t.shape[-1] not in self._widths]
        if not fitting:
            found = ", ".join(str(list(tensor.shape)) for tensor in tensors[:4]) or type(output).__name__
            raise NoLogits(f"for ids of the shape {list(shape)} it returns {found}, and no logits")
        logits = next((t for t in fitting if t.shape[-1] in self._table_sizes), fitting[0])
        return logits if logits.shape[:-1] == shape else logits.reshape(*shape, -1)


def arguments_of(module: nn.Module) -> dict[str, bool]:
    """The named arguments of forward after the ids, and whether each is required."""
    others = list(inspect.signature(module.forward).parameters.values())[1:]
    return {
        p.name: p.default is p.empty for p in others if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def is_from_transformers(module: nn.Module) -> bool:
    """Whether it is a transformers model, or a peft model around one."""
    return any(base.__name__ in ("PreTrainedModel", "PeftModel") for base in type(module).__mro__)


def _takes_use_cache(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return "use_cache" in parameters or (takes_any and is_from_transformers(module))


def _calls_compiled_code(module: nn.Module) -> bool:
    """Whether `torch.compile` decorates a method or a function beside it, which no copy can take off."""
    kinds = {base for part in module.modules() for base in type(part).__mro__}
    values = [value for kind in kinds for value in vars(kind).values()]
    files = {id(value.__globals__): value.__globals__ for value in values if type(value) is FunctionType}
    values += [value for scope in files.values() for value in list(scope.values())]
    return any(type(value) is FunctionType and hasattr(value, UNCOMPILED) for value in values)


@contextmanager
def _without_compiling() -> Iterator[None]:
    """Compiling for each new length would take minutes, and would hide the operations from the recorder."""
    with _STANCE_LOCK, torch.compiler.set_stance("force_eager"):
        yield


def _holds_rows(tensor: Tensor, shape: tuple[int, int]) -> bool:
    """Whether it has a row of floats for each id, flattened or not."""
    if not tensor.is_floating_point() or tensor.ndim == 0 or tensor.shape[-1] < 2:
        return False
    leading = [size for size in tensor.shape[:-1] if size != 1]
    return leading in ([size for size in shape if size != 1], [shape[0] * shape[1]])


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(named := getattr(output, "logits", None), Tensor):
        yield named
    elif isinstance(output, Mapping):
        yield from _tensors_in(output["logits"] if "logits" in output else list(output.values()))
    elif isinstance(output, tuple | list):
        for item in output:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(output):
        yield from _tensors_in([getattr(output, field.name) for field in dataclasses.fields(output)])


class _LossReached(BaseException):
    """Ends a forward pass at its loss. The author's `except Exception` must not swallow it."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits


class OnDevice(TorchFunctionMode):
    """Keeps new tensors on one device. Training scripts often name theirs in a global variable."""

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": self._redirected(kwargs["device"])}
        elif func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], self._redirected(args[1]), *args[2:])
        elif func is Tensor.cuda:
            return args[0].to(self._device)
        return func(*args, **kwargs)

    def _redirected(self, device: Any) -> Any:
        return device if str(device) == "meta" else self._device


class _Interception(OnDevice):
    """Also reads the logits that forward would not return."""

    def __init__(self, device: torch.device, convention: Convention, shape: tuple[int, int]) -> None:
        super().__init__(device)
        self._convention, self._shape = convention, shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reading = self._convention.reading
        if func in (F.cross_entropy, F.nll_loss) and reading in ("loss", "shifted loss"):
            if _holds_rows(logits := args[0].movedim(1, -1) if args[0].ndim > 2 else args[0], self._shape):
                raise _LossReached(logits)
        elif func is Tensor.__getitem__ and reading == "unsliced" and self._takes_last_position(*args):
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)

    def _takes_last_position(self, tensor: Tensor, index: Any) -> bool:
        if tensor.ndim != 3 or tensor.shape[:2] != self._shape:
            return False
        parts = list(index) if isinstance(index, tuple) else [index]
        time = 0 if self._convention.layout == "time first" else 1
        if len(parts) <= time or any(isinstance(part, Tensor) for part in parts):
            return False
        return parts.pop(time) in LAST_POSITION and all(part in (slice(None), ...) for part in parts)
