"""Graphs that could make a kernel read out of bounds, or take too much memory, are refused by their cause."""

import math
import random
from contextlib import suppress

import pytest
import torch

from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.check import GraphError
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import Span, View

TENSORS = {"w": ops.TensorSpec((8, 8))}
MATRIX, ROW, TRIPLE = View.whole("w", (8, 8)), View.whole("w", (8,)), View.whole("w", (3,))
TOKENS, EIGHT, FOUR = range(3)
START = ops.Tokens(()), ops.Lookup((TOKENS,), MATRIX), ops.Select((EIGHT,), (Span(0, 0, 4),))


def graph_with(*nodes, **changes):
    fields = {"vocab_size": 8, "context": 8, "tensors": TENSORS, "logits": EIGHT, "hidden": EIGHT}
    return Graph(nodes=START + nodes, **fields | changes)


def attention(inputs=(EIGHT,) * 3, **changes):
    return ops.Attention(inputs, **{"heads": 2, "kv_heads": 2, "scale": 1.0} | changes)


def program(*steps, inputs=(TOKENS,), constants=()):
    return ops.IntegerProgram(inputs, constants, tuple(ops.IntegerStep("add", *step) for step in steps))


def repeated(count):
    return ops.Select((TOKENS,), (Span(0, 0, count, stride=0),))


BAD_NODES = [
    ("not before it", ops.Dropout((3,), "residual")),
    ("not before it", ops.Dropout((-1,), "residual")),
    ("needs 2 inputs", ops.Elementwise((EIGHT,), "add")),
    ("does not list", ops.Constant((), View.whole("other", (1,)))),
    ("wrong axes", ops.Constant((), View("w", (2, 2), (1,)))),
    ("wrong axes", ops.Constant((), View("w", (), ()))),
    ("outside the tensor", ops.Constant((), View("w", (8,), (1,), 57))),
    ("outside the tensor", ops.Constant((), View("w", (8,), (-1,), 10))),
    ("outside the tensor", ops.Constant((), View("w", (0,), (1,)))),
    ("outside the tensor", ops.Constant((), View("w", (1,), (2**64,)))),
    ("larger than the tensor", ops.Constant((), View("w", (2**20,), (0,)))),
    ("NaN", ops.Scalar((), math.nan)),
    ("one feature", ops.Lookup((FOUR,), MATRIX)),
    ("one feature each", program((0, 0), inputs=(FOUR,))),
    ("no steps", program()),
    ("a step reads", program((0, 1))),
    ("int64", program((0, 1), constants=(2**63,))),
    ("does not take 4", ops.Linear((FOUR,), MATRIX)),
    ("bias does not fit", ops.Linear((EIGHT,), MATRIX, TRIPLE)),
    ("spans do not match", ops.Select((FOUR,), (Span(1, 0, 1),))),
    ("outside an input", ops.Select((FOUR,), (Span(0, 0, 3, stride=2),))),
    ("outside an input", ops.Select((FOUR,), (Span(0, 3, 2, stride=-1),))),
    ("lag of -1", ops.Select((FOUR,), (Span(0, 0, 4, lag=-1),))),
    ("lag of 1025", ops.Select((FOUR,), (Span(0, 0, 4, lag=1025),))),
    ("0 features", ops.Select((), ())),
    ("1,099,511,627,776 features", repeated(2**40)),
    ("groups of 3", ops.Reduce((EIGHT,), "sum", 3)),
    ("groups of 0", ops.Norm((EIGHT,), 0, True, 1e-5)),
    ("epsilon", ops.Norm((EIGHT,), 8, True, math.nan)),
    ("gain or bias", ops.Norm((EIGHT,), 4, True, 1e-5, TRIPLE)),
    ("does not fit a head", ops.Rotary((EIGHT,), 4, MATRIX)),
    ("does not cover the context", ops.Rotary((EIGHT,), 8, ROW)),
    ("keys are not as long", attention((EIGHT, FOUR, EIGHT))),
    ("groups of 4", attention(kv_heads=4)),
    ("4,096 heads", attention(heads=2**13)),
    ("scale", attention(scale=math.inf)),
    ("soft cap", attention(soft_cap=0.0)),
    ("window", attention(window=0)),
    ("a row a head", attention(distance_bias=MATRIX)),
    ("one sink", attention(sinks=TRIPLE)),
    ("choose 5 of 4", ops.Route((EIGHT,), 4, 5)),
    ("groups of 2", ops.Gather((EIGHT, TOKENS), 4)),
    ("one shape", ops.ExpertLinear((EIGHT, TOKENS), (MATRIX, ROW))),
    ("one shape", ops.ExpertLinear((EIGHT, TOKENS), ())),
    ("choose 4 of 1", ops.ExpertLinear((EIGHT, FOUR), (MATRIX,))),
    ("do not take 4", ops.ExpertLinear((FOUR, TOKENS), (MATRIX,))),
    ("biases do not fit", ops.ExpertLinear((EIGHT, TOKENS), (MATRIX, MATRIX), (ROW,))),
]


@pytest.mark.parametrize(("cause", "node"), BAD_NODES)
def test_a_bad_node_is_named_with_its_cause(cause, node):
    with pytest.raises(GraphError, match=rf"node 3 of the graph \({node.op}\).*{cause}"):
        graph_with(node)


def test_widths_that_do_not_divide_are_not_broadcast():
    with pytest.raises(GraphError, match=r"widths \[3, 8\] do not fit"):
        graph_with(repeated(3), ops.Elementwise((3, EIGHT), "add"))


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("context of 0", {"context": 0}),
        ("4 logits for 8", {"logits": FOUR}),
        ("output is not a node", {"hidden": -1}),
        ("dropout", {"dropout": ops.DropoutRates(attention=1.0)}),
        ("impossible shape", {"tensors": TENSORS | {"other": ops.TensorSpec((-8, -8))}}),
    ],
)
def test_a_bad_graph_is_refused(cause, changes):
    with pytest.raises(GraphError, match=cause):
        graph_with(**changes)


@pytest.mark.parametrize(
    "nodes",
    [
        [repeated(2**24)],
        [repeated(2**16)] * 64,
        [repeated(2**16), ops.Select((3,), tuple(Span(0, 0, 1, lag=lag) for lag in range(1024)))],
        [repeated(256), *[ops.Linear((3,), View("w", (512, 256), (0, 0)))] * 200],
        [ops.Lookup((TOKENS,), View("w", (2**17 - rows, 1), (0, 0))) for rows in range(200)],
        [repeated(2**14), repeated(256), ops.ExpertLinear((3, 4), (View("w", (2**14,), (0,)),) * 256)],
    ],
    ids=["one width", "many widths", "lags", "matrices", "tables", "experts"],
)
def test_small_tensors_cannot_ask_for_much_memory(nodes):
    with pytest.raises(GraphError, match="too many for the 64 numbers"):
        graph_with(*nodes)


def any_node(chance, count):
    """A node with no regard for what its inputs are, or whether they fit."""
    a, b, c = (chance.randrange(count) for _ in range(3))
    size, other = chance.choices((1, 2, 4), k=2)
    vector, matrix = View.whole("w", (size,)), View("w", (size, other), (1, 8))
    maybe = chance.choice((None, vector))
    function = chance.choice(list(ops.ARITY))
    return chance.choice([
        ops.Scalar((), chance.choice((0.0, -2.5, math.inf, 1e300))),
        ops.Constant((), vector),
        ops.Lookup((a,), matrix),
        program((0, 1), inputs=(a, b)),
        ops.Linear((a,), matrix, maybe),
        ops.Select((a, b), (Span(0, 0, size, stride=0, lag=chance.choice((0, 1, 9))), Span(1, 0, size))),
        ops.Select((a,), (Span(0, size - 1, other),)),
        ops.Elementwise((a, b, c)[: ops.ARITY[function]], function),
        ops.Reduce((a,), "max", size),
        ops.Norm((a,), size, chance.random() < 0.5, 0.0, maybe, chance.choice((None, vector))),
        ops.Rotary((a,), size, View.whole("w", (8, 2))),
        attention((a, b, c), heads=size, kv_heads=other, sinks=maybe),
        attention((a, a, a), heads=size, kv_heads=size, distance_bias=chance.choice((None, matrix))),
        ops.Route((a,), size, other),
        ops.Gather((a, b), size),
        ops.ExpertLinear((a, b), (matrix,) * 4, (vector,) * 4),
        ops.Dropout((a,), "residual"),
    ])  # fmt: skip


@pytest.mark.parametrize("shape", [(5,), (2, 5), (1, 1)], ids=str)
@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16", "autocast"])
def test_whatever_passes_the_check_runs(shape, precision):
    chance, tokens = random.Random(f"{shape} {precision}"), torch.ones(shape, dtype=torch.long)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    weights = {"w": torch.linspace(-2, 2, 64, dtype=dtype).view(8, 8)}
    for _ in range(20):
        builder = GraphBuilder(8, TENSORS)
        builder.add(ops.Tokens(()))
        builder.add(ops.Positions(()))
        while len(builder.nodes) < 40:
            with suppress(GraphError):
                builder.add(any_node(chance, len(builder.nodes)))
        graph = Graph(builder.widths[-1], 8, TENSORS, tuple(builder.nodes), 39, 39)
        with torch.autocast("cpu", enabled=precision == "autocast"):
            values = Interpreter(graph, weights, tokens).run(range(40))
            (last,) = Interpreter(graph, weights, tokens).logits_at([slice(-1, None)])
        assert [value.shape for value in values] == [(*shape, width) for width in graph.widths]
        assert last.shape == values[-1][..., -1:, :].shape
