"""What a backend is given to emit: a list of instructions over buffers, and the tensors that they name.

Instructions run one after another, each over all the rows of a step. Every tensor is named whole: a matrix
or a table is [rows, columns], and a vector has one axis.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from gptserve.backends.lowering.cache_shape import CacheShape
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import (
    Activation,
    Attention,
    Elementwise,
    Gather,
    IntegerProgram,
    Lookup,
    Norm,
    Positions,
    Reduce,
    Rotary,
    Route,
    Select,
    Tokens,
)

if TYPE_CHECKING:  # It imports torch, which a program from the cache does not need.
    from gptserve_model.weights import Readable

# A step has a row for each token, and fewer rows for its samples, which are the tokens that need logits.
Rows = Literal["tokens", "samples"]


@dataclass(frozen=True)
class Buffer:
    """Rows of float32 values. Equal buffers are the same memory.

    A `local` one is a single row that lives within one row program, and a `constant` one is a single row
    that is the vector `tensor`.
    """

    kind: Literal[Rows, "local", "constant"]
    number: int
    width: int
    tensor: str | None = None
    # Only matmuls that have no norm and are not exact read it, and whole, so it may have their precision.
    feeds_matmuls: bool = False

    @property
    def whole(self) -> "Slice":
        return Slice(self, 0, self.width)


@dataclass(frozen=True)
class Slice:
    """Neighbouring features of a buffer. They may start anywhere."""

    buffer: Buffer
    start: int
    width: int


@dataclass(frozen=True)
class StoreLag:
    """Keeps its input in the KV pool, at `offset` among the token's lagged features."""

    offset: int


@dataclass(frozen=True)
class LoadLag:
    """What an earlier instruction or step stored at `offset` for the token `lag` before, or else zeros."""

    offset: int
    lag: int


# These mean what they mean in a graph, except that `RowStep` names their inputs. A `Select` has no lag.
RowOperation = (
    Tokens | Positions | Lookup | IntegerProgram | Select | Elementwise | Reduce | Norm | Rotary | Route
    | Gather | StoreLag | LoadLag
)  # fmt: skip


@dataclass(frozen=True)
class RowStep:
    """One operation on one row. Its target is none of its inputs, and only `StoreLag` has none."""

    operation: RowOperation
    inputs: tuple[Slice, ...]
    target: Buffer | None


@dataclass(frozen=True)
class RowProgram:
    """Steps that each row takes by itself. A sample reads a buffer of tokens at its own token's row."""

    rows: Rows
    steps: tuple[RowStep, ...]


@dataclass(frozen=True)
class Matmul:
    """target = activation(matrix @ norm(source) + bias) + residual. All its buffers have the same rows.

    With `choices`, there is a matrix for each expert, and the target has a result for each choice, side by
    side. The source is then one vector or a vector for each choice, and there is no norm and no residual.
    """

    source: Slice
    target: Buffer
    matrices: tuple[str, ...]  # Each is [outputs, inputs].
    biases: tuple[str, ...]
    norm: Norm | None = None  # It is of the whole source.
    activation: Activation | None = None
    gated: bool = False  # The first half of the outputs is activated, and multiplies the second half.
    residual: Slice | None = None  # It may be the target itself, and never comes with an activation.
    choices: Slice | None = None
    exact: bool = False  # It is a router or a small gate, which stays in float32 whatever the dtype.


@dataclass(frozen=True)
class Heads:
    """Queries or keys, and what is still to be done to each head."""

    source: Slice
    norm: Norm | None = None  # It is an RMSNorm of one head, with no bias, and the heads share any gain.
    rotary: Rotary | None = None  # Its pairs lie as the backend asked.
    norm_first: bool = True


@dataclass(frozen=True)
class Attend:
    """Stores every token's keys and values in the cache's layer, and attends. Its rows are tokens."""

    attention: Attention
    layer: int
    queries: Heads
    keys: Heads
    values: Slice
    target: Buffer
    samples_only: bool  # Only the rows that are sampled will be read.
    # The instruction before is a matmul whose target is just the queries, keys and values, in that order,
    # and nothing else reads them.
    projected: bool


Instruction = RowProgram | Matmul | Attend


class HiddenState(NamedTuple):
    """The final hidden state is norm(source). No buffer has it, since the norm is fused into the head."""

    source: Slice  # It lasts to the end of the program.
    norm: Norm | None


@dataclass(frozen=True)
class Program:
    """A lowered model."""

    instructions: tuple[Instruction, ...]
    logits: Buffer  # Its rows are samples, and it holds nothing else.
    hidden: HiddenState
    cache: CacheShape
    graph: Graph  # It computes the same logits from the same tensors, and lists their shapes.

    @property
    def matmuls(self) -> list[Matmul]:
        return [instruction for instruction in self.instructions if isinstance(instruction, Matmul)]


@dataclass(frozen=True)
class Lowered:
    """A program with its tensors. They keep the model's own weights alive, so drop them after packing."""

    program: Program
    tensors: "Readable"  # Most are computed when they are read, so that only one at a time takes memory.
    # These matrices and tables may be held in the serving precision. The other tensors stay in float32.
    roundable: frozenset[str]
