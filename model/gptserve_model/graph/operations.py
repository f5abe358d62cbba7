"""The operations that a model is made of. They are plain data, which a checkpoint holds as JSON.

Every value is [tokens, features], and is named by the index of the node that computes it. There is no
reshape and no control flow. Only `Attention`, and a `Select` with a lag, read other tokens, and only
earlier ones, so every graph is causal and keeps the rows of a batch apart.

Token ids, positions and the choices of a `Route` are whole numbers below 2**24, which float32 holds exactly.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from pydantic import ConfigDict, Field, PlainSerializer

Activation = Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"]
Unary = Literal[
    "abs", "cos", "erf", "exp", "floor", "log", "round", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"
]
Binary = Literal["add", "sub", "mul", "div", "maximum", "minimum", "equal", "less"]
Function = Literal[Activation, Unary, Binary, "where"]
IntegerFunction = Literal["add", "sub", "mul", "floor_divide", "remainder", "and", "or", "xor"]
# JSON has no infinity, so a file spells it "inf" or "-inf".
Number = Annotated[float, PlainSerializer(lambda x: x if math.isfinite(x) else str(x), when_used="json")]

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
ARITY: dict[Function, int] = {
    **dict.fromkeys((*ACTIVATIONS, *get_args(Unary)), 1),
    **dict.fromkeys(get_args(Binary), 2),
    "where": 3,
}


class Data:
    """Tells pydantic how a file may spell the dataclasses below."""

    __pydantic_config__ = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class View(Data):
    """Part of a named tensor, as `torch.as_strided` would take it from the tensor's row-major elements.

    Parameters thus keep their author's names, layouts and ties. Where a vector is wanted, all axes are
    flattened. Where a matrix or a table is wanted, all but the last are.
    """

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "View":
        return cls(name, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]


@dataclass(frozen=True)
class Operation(Data):
    """A node. Its `inputs` are the indices of earlier nodes."""

    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Tokens(Operation):
    """The token's id."""

    op: Literal["tokens"] = "tokens"


@dataclass(frozen=True)
class Positions(Operation):
    """The token's position, from 0."""

    op: Literal["positions"] = "positions"


@dataclass(frozen=True)
class Scalar(Operation):
    """One number, which may be infinite."""

    value: Number
    op: Literal["scalar"] = "scalar"


@dataclass(frozen=True)
class Constant(Operation):
    """A vector that is the same for every token, such as a learned gain."""

    vector: View
    op: Literal["constant"] = "constant"


@dataclass(frozen=True)
class Lookup(Operation):
    """The row of a table that its one-feature input names. An index outside the table is clamped."""

    table: View
    op: Literal["lookup"] = "lookup"


@dataclass(frozen=True)
class IntegerStep(Data):
    """A function of two of a program's numbers: its inputs, then its constants, then its earlier steps."""

    function: IntegerFunction
    left: int
    right: int


@dataclass(frozen=True)
class IntegerProgram(Operation):
    """Wrapping int64 arithmetic on one-feature inputs, as in a hash of two tokens. It gives its last step.

    Inputs and the result are clamped to [0, 2**24 - 1]. Division rounds down, and by zero it gives zero.
    """

    constants: tuple[int, ...]
    steps: tuple[IntegerStep, ...]
    op: Literal["integer_program"] = "integer_program"


@dataclass(frozen=True)
class Linear(Operation):
    """The product with an [outputs, inputs] matrix, plus a bias."""

    matrix: View
    bias: View | None = None
    op: Literal["linear"] = "linear"


@dataclass(frozen=True)
class Span(Data):
    """`count` features of `inputs[input]`, `stride` apart, from the token `lag` before this one.

    A stride of 0 repeats one feature. Before the first token, every feature is zero.
    """

    input: int
    start: int
    count: int
    stride: int = 1
    lag: int = 0


@dataclass(frozen=True)
class Select(Operation):
    """Spans of features, side by side. It stands for slices, joins, permutations and shifts in time."""

    spans: tuple[Span, ...]
    op: Literal["select"] = "select"


@dataclass(frozen=True)
class Elementwise(Operation):
    """A function of each feature. Comparisons give 0 or 1, and `where` tests its first input against 0.

    An input may be narrower than the widest, if its width divides that. Each of its features then serves
    that many neighbours, so a width of 1 is a broadcast, and a gate for each head needs no `Select`.
    """

    function: Function
    op: Literal["elementwise"] = "elementwise"


@dataclass(frozen=True)
class Reduce(Operation):
    """The sum or the maximum of each group of `size` neighbouring features."""

    function: Literal["sum", "max"]
    size: int
    op: Literal["reduce"] = "reduce"


@dataclass(frozen=True)
class Norm(Operation):
    """A LayerNorm if `centred`, and otherwise an RMSNorm, of each group of `size` neighbouring features.

    The gain and the bias have either `size` elements, which the groups share, or one for each feature.
    """

    size: int
    centred: bool
    eps: float
    gain: View | None = None
    bias: View | None = None
    op: Literal["norm"] = "norm"


@dataclass(frozen=True)
class Rotary(Operation):
    """Turns pairs (a, b) of each head into (a cos - b sin, b cos + a sin).

    A row of the table holds a position's cosines and then its sines, with any sign or scale. It is as wide
    as the leading part of a head that is turned. The pairs are neighbours if `interleaved`, and otherwise
    half of that part apart.
    """

    head_size: int
    table: View
    interleaved: bool = False
    op: Literal["rotary"] = "rotary"


@dataclass(frozen=True)
class Attention(Operation):
    """Causal attention over the inputs (queries, keys, values). Neighbouring heads share a KV head.

    A score is a product times `scale`, then `soft_cap * tanh(score / soft_cap)`, then plus the bias.
    """

    heads: int
    kv_heads: int
    scale: float
    soft_cap: float | None = None
    window: int | None = None  # A token sees this many keys, counting its own.
    distance_bias: View | None = None  # This is [heads, distances], and its last column serves all beyond.
    sinks: View | None = None  # Each head has one more score in its softmax, with a value of zero.
    op: Literal["attention"] = "attention"


@dataclass(frozen=True)
class Route(Operation):
    """Where the `count` largest of each group of `size` features are in it: largest first, then lowest."""

    size: int
    count: int
    op: Literal["route"] = "route"


@dataclass(frozen=True)
class Gather(Operation):
    """From each group of `size` features of its first input, those that the second's group names.

    An index outside the group is clamped.
    """

    size: int
    op: Literal["gather"] = "gather"


@dataclass(frozen=True)
class ExpertLinear(Operation):
    """For each expert that the second input names, its linear layer of the first input, side by side.

    The first input is either one vector that the chosen experts share, or a vector for each, side by side.
    An index that names no expert is clamped.
    """

    matrices: tuple[View, ...]
    biases: tuple[View, ...] = ()
    op: Literal["expert_linear"] = "expert_linear"


@dataclass(frozen=True)
class Dropout(Operation):
    """Its input, from which training may drop values. Attention has this place built in."""

    place: Literal["embedding", "residual"]
    op: Literal["dropout"] = "dropout"


Node = Annotated[
    Tokens | Positions | Scalar | Constant | Lookup | IntegerProgram | Linear | Select | Elementwise | Reduce
    | Norm | Rotary | Attention | Route | Gather | ExpertLinear | Dropout,
    Field(discriminator="op"),
]  # fmt: skip


@dataclass(frozen=True)
class TensorSpec(Data):
    """A tensor that a graph needs. One that is not `trainable` is a table that its author computed."""

    shape: tuple[int, ...]
    trainable: bool = True


@dataclass(frozen=True)
class DropoutRates(Data):
    """The share of values that training drops in each place."""

    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


def views_of(node: Node) -> list[View]:
    """Every view that a node reads."""
    values = [value for held in vars(node).values() for value in (held if type(held) is tuple else (held,))]
    return [value for value in values if isinstance(value, View)]


def matrices_of(node: Node) -> tuple[View, ...]:
    """The views that a node multiplies its input by."""
    if isinstance(node, Linear):
        return (node.matrix,)
    return node.matrices if isinstance(node, ExpertLinear) else ()


def reads_other_tokens(node: Node) -> bool:
    return isinstance(node, Attention) or (isinstance(node, Select) and any(span.lag for span in node.spans))


def varies_by_itself(node: Node) -> bool:
    """Whether its value can differ from token to token even if those of its inputs do not."""
    return isinstance(node, Tokens | Positions | Rotary) or reads_other_tokens(node)
