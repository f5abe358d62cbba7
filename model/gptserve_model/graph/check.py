"""Checks one node against those before it. Kernels use raw addresses, and trust whatever passes here."""

import math
from collections.abc import Mapping, Sequence
from typing import assert_never

from gptserve_model.errors import ModelError
from gptserve_model.graph.operations import (
    ARITY,
    Attention,
    Constant,
    Dropout,
    Elementwise,
    ExpertLinear,
    Gather,
    IntegerProgram,
    Linear,
    Lookup,
    Node,
    Norm,
    Positions,
    Reduce,
    Rotary,
    Route,
    Scalar,
    Select,
    TensorSpec,
    Tokens,
    View,
    views_of,
)

EXACT_INTEGERS = 2**24  # Past this, float32 stops telling whole numbers apart. It bounds every size.
FLOAT32_LIMIT = 3.4e38
FLOAT32_TINY = 1.2e-38
# These are many times what any published model has, so that more is a mistake or an attack.
MAX_AXES = 8
MAX_LAG = 1024
MAX_INTEGER_STEPS = 256
MAX_HEADS = 2**12
MAX_HEAD_SIZE = 2**17


class GraphError(ModelError):
    """A graph that is not well formed."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise GraphError(problem)


def checked_width(node: Node, widths: Sequence[int], tensors: Mapping[str, TensorSpec], context: int) -> int:
    """The node's number of features, given those of the nodes before it. Raises GraphError."""
    require(all(0 <= source < len(widths) for source in node.inputs), "it reads a node that is not before it")
    wanted = _input_count(node)
    require(wanted in (None, len(node.inputs)), f"it needs {wanted} inputs, and has {len(node.inputs)}")
    for view in views_of(node):
        _check_view(view, tensors)
    width = _width(node, [widths[source] for source in node.inputs], context)
    require(0 < width <= EXACT_INTEGERS, f"it would have {width:,} features")
    return width


def _input_count(node: Node) -> int | None:
    match node:
        case Tokens() | Positions() | Scalar() | Constant():
            return 0
        case Gather() | ExpertLinear():
            return 2
        case Attention():
            return 3
        case Elementwise():
            return ARITY[node.function]
        case Select() | IntegerProgram():
            return None
    return 1


def _check_view(view: View, tensors: Mapping[str, TensorSpec]) -> None:
    require(view.name in tensors, f"it reads the tensor {view.name!r}, which the graph does not list")
    require(0 < len(view.shape) == len(view.strides) <= MAX_AXES, f"its view of {view.name!r} has wrong axes")
    size = math.prod(tensors[view.name].shape)
    last = view.offset + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    inside = min(view.shape) > 0 and min(view.offset, *view.strides) >= 0 and max(last, *view.strides) <= size
    require(inside and last < size, f"it reads outside the tensor {view.name!r}")
    # A stride of 0 could otherwise make a small file ask for any amount of memory.
    require(view.size <= max(size, MAX_HEAD_SIZE), f"its view of {view.name!r} is larger than the tensor")


def _width(node: Node, inputs: list[int], context: int) -> int:
    match node:
        case Tokens() | Positions():
            return 1
        case Scalar():
            require(not math.isnan(node.value), "its value is NaN")
            return 1
        case Constant():
            return node.vector.size
        case Lookup():
            require(inputs == [1], "its index must be one feature")
            require(node.table.rows <= EXACT_INTEGERS, "its table has too many rows")
            return node.table.columns
        case IntegerProgram():
            _check_integer_program(node, inputs)
            return 1
        case Linear():
            require(node.matrix.columns == inputs[0], f"its matrix does not take {inputs[0]} features")
            require(
                node.bias is None or node.bias.size == node.matrix.rows, "its bias does not fit its matrix"
            )
            return node.matrix.rows
        case Select():
            return _select_width(node, inputs)
        case Elementwise():
            require(all(max(inputs) % width == 0 for width in inputs), f"the widths {inputs} do not fit")
            return max(inputs)
        case Reduce():
            return _groups(inputs[0], node.size)
        case Norm():
            _groups(inputs[0], node.size)
            require(0 <= node.eps < FLOAT32_LIMIT, f"its epsilon is {node.eps}")
            fit = all(view.size in (node.size, inputs[0]) for view in views_of(node))
            require(fit, "its gain or bias does not fit its input")
            return inputs[0]
        case Rotary():
            _groups(inputs[0], node.head_size)
            turned = node.table.columns
            require(turned % 2 == 0 and turned <= node.head_size, "its table does not fit a head")
            require(node.table.rows >= context, f"its table does not cover the context of {context:,}")
            return inputs[0]
        case Attention():
            return _attention_width(node, *inputs)
        case Route():
            require(0 < node.count <= node.size, f"it cannot choose {node.count} of {node.size}")
            return _groups(inputs[0], node.size) * node.count
        case Gather():
            _groups(inputs[1], _groups(inputs[0], node.size))
            return inputs[1]
        case ExpertLinear():
            return _expert_width(node, *inputs)
        case Dropout():
            return inputs[0]
    assert_never(node)


def _groups(width: int, size: int) -> int:
    require(size > 0 and width % size == 0, f"{width} features do not make groups of {size}")
    return width // size


def _check_integer_program(node: IntegerProgram, inputs: list[int]) -> None:
    require(set(inputs) == {1}, "it needs inputs of one feature each")
    known = len(inputs) + len(node.constants)
    require(bool(node.steps) and known + len(node.steps) <= MAX_INTEGER_STEPS, "it has no steps, or too many")
    require(all(-(2**63) <= number < 2**63 for number in node.constants), "a constant does not fit int64")
    for count, step in enumerate(node.steps, known):
        require(0 <= step.left < count and 0 <= step.right < count, "a step reads one that is not before it")


def _select_width(node: Select, inputs: list[int]) -> int:
    require(
        {span.input for span in node.spans} == set(range(len(inputs))), "its spans do not match its inputs"
    )
    for span in node.spans:
        width, last = inputs[span.input], span.start + (span.count - 1) * span.stride
        inside = span.count > 0 and span.start >= 0 and 0 <= span.stride <= width and last < width
        require(inside, f"it reads outside an input of {width} features")
        require(0 <= span.lag <= MAX_LAG, f"it has a lag of {span.lag}, and the most is {MAX_LAG}")
    return sum(span.count for span in node.spans)


def _attention_width(node: Attention, queries: int, keys: int, values: int) -> int:
    require(node.heads <= MAX_HEADS, f"it has more than {MAX_HEADS:,} heads")
    _groups(node.heads, node.kv_heads)
    key_size, value_size = _groups(queries, node.heads), _groups(values, node.kv_heads)
    require(keys == node.kv_heads * key_size, "its keys are not as long as its queries")
    require(max(key_size, value_size) <= MAX_HEAD_SIZE, "its heads are too large")
    require(FLOAT32_TINY < node.scale < FLOAT32_LIMIT, f"its scale is {node.scale}")
    cap, window = node.soft_cap, node.window
    require(cap is None or FLOAT32_TINY < cap < FLOAT32_LIMIT, f"its soft cap is {cap}")
    require(window is None or 0 < window <= EXACT_INTEGERS, f"its window is {window}")
    require(
        node.distance_bias is None or node.distance_bias.rows == node.heads, "its bias needs a row a head"
    )
    require(node.sinks is None or node.sinks.size == node.heads, "it needs one sink for each head")
    return node.heads * value_size


def _expert_width(node: ExpertLinear, features: int, chosen: int) -> int:
    shapes = {(matrix.rows, matrix.columns) for matrix in node.matrices}
    require(len(shapes) == 1, "it needs experts of one shape")
    ((outputs, inputs),) = shapes
    require(chosen <= len(node.matrices), f"it cannot choose {chosen} of {len(node.matrices)} experts")
    require(features in (inputs, chosen * inputs), f"its matrices do not take {features} features")
    fit = len(node.biases) in (0, len(node.matrices)) and all(bias.size == outputs for bias in node.biases)
    require(fit, "its biases do not fit its matrices")
    return chosen * outputs
