"""Building a graph, and counting its work."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.check import GraphError
from gptserve_model.graph.cost import TokenCost, token_cost
from gptserve_model.graph.features import features_at, features_of, select_of
from gptserve_model.graph.graph import unused_name
from gptserve_model.graph.operations import Span
from tests.support.models import LLAMA, random_model


def embedded():
    builder = GraphBuilder(16)
    return builder, builder.add(ops.Lookup((builder.add(ops.Tokens(())),), builder.declare("table", (5, 8))))


def test_equal_nodes_are_one_but_dropouts_stay_apart():
    builder, x = embedded()
    assert builder.apply("tanh", x) == builder.apply("tanh", x) != builder.apply("sin", x)
    assert builder.slice(x, 2, 4) == builder.select(features_at(x, range(2, 6)))
    assert builder.add(ops.Dropout((x,), "residual")) != builder.add(ops.Dropout((x,), "residual"))


def test_a_select_of_a_select_reads_the_source_and_adds_the_lags():
    builder, x = embedded()
    odd = builder.select(features_at(x, [1, 3, 5, 7], lag=1))
    last = builder.select(features_at(odd, [2, 3], lag=2))
    assert builder.nodes[last] == ops.Select((x,), (Span(0, 5, 2, stride=2, lag=3),))
    assert builder.join([builder.slice(x, 0, 3), builder.slice(x, 3, 5)]) == x


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 4), st.integers(0, 1)), min_size=1))
def test_any_features_survive_being_written_as_spans(features):
    assert features_of(select_of(np.array(features))).tolist() == list(map(list, features))


def test_a_bad_node_is_refused_as_it_is_added_and_leaves_no_trace():
    builder, x = embedded()
    with pytest.raises(GraphError, match="outside an input of 8"):
        builder.slice(x, 6, 3)
    assert len(builder.nodes) == len(builder.widths) == 2


def test_finishing_drops_what_the_outputs_do_not_need():
    builder, x = embedded()
    builder.add(ops.Linear((x,), builder.declare("unused", (3, 8))))
    graph = builder.finish(builder.apply("tanh", x), x)
    assert (list(graph.tensors), graph.nodes[2:]) == (["table"], (ops.Elementwise((1,), "tanh"),))
    assert (graph.logits, graph.hidden, graph.vocab_size) == (2, 1, 8)


def test_a_new_tensor_never_takes_an_authors_name():
    assert unused_name("mask", {"mask", "mask 2"}) == "mask 3"


def test_a_transformers_token_costs_its_matrices():
    layer = 64 * (64 + 2 * 32) + 64 * 64 + 3 * 64 * 96
    assert token_cost(random_model(kv_heads=2, **LLAMA).graph) == TokenCost(2 * layer, 64 * 300, 2 * 2 * 64)


def test_idle_experts_and_constants_cost_nothing():
    builder, x = embedded()
    experts = tuple(builder.declare(f"expert {number}", (3, 8)) for number in range(8))
    mixed = builder.add(ops.ExpertLinear((x, builder.add(ops.Route((x,), 8, 2))), experts))
    constant = builder.add(ops.Linear((builder.scalar(1),), builder.declare("shift", (6, 1))))
    hidden = builder.apply("add", mixed, constant)
    head = builder.add(ops.Linear((hidden,), builder.declare("head", (5, 6))))
    assert token_cost(builder.finish(head, hidden)) == TokenCost(2 * 3 * 8, 5 * 6, 0)
