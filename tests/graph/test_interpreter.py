"""The interpreter computes what each operation's definition says."""

import itertools
from typing import get_args

import numpy as np
import pytest
import torch

from gptserve_model.graph import attention, functions
from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.interpreter import Interpreter
from tests.graph.formulas import INTEGER_FUNCTIONS, Formulas
from tests.support.graphs import FEATURES, SEEDS, features_of_seed, random_model, random_tokens
from tests.support.models import logits


def assert_follows_the_formulas(model, length=26):
    tokens, formulas = random_tokens(model, 2, length), Formulas(model.graph, model.weights)
    expected = np.array([formulas.logits(token) for token in tokens[1].tolist()])
    assert expected.std() > 0.5
    # Positions are float32, and so is what is computed from them alone.
    np.testing.assert_allclose(logits(model, tokens, torch.float64)[1], expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(logits(model, tokens[1]), expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_the_logits_of_the_formulas(seed):
    assert_follows_the_formulas(random_model(seed))


def test_the_seeds_have_every_feature_operation_and_function():
    assert set().union(*map(features_of_seed, SEEDS)) == set(FEATURES)
    nodes = [node for seed in SEEDS for node in random_model(seed).graph.nodes]
    assert set(map(type, nodes)) == set(get_args(get_args(ops.Node)[0]))
    assert {node.function for node in nodes if node.op == "elementwise"} == set(ops.ARITY)
    steps = [step for node in nodes if node.op == "integer_program" for step in node.steps]
    assert {step.function for step in steps} == set(get_args(ops.IntegerFunction))


def test_long_texts_and_large_heads_take_other_paths_to_the_same_logits(monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(functions, "LARGEST_SWAP_MATRIX", 0)
    assert_follows_the_formulas(random_model(0, ["window", "distance_bias", "partial_rotary"], layers=2))


@pytest.mark.parametrize("features", [["final_lag", "lag"], ["no_attention"], ["experts", "capped_logits"]])
def test_the_logits_of_some_tokens_are_those_rows_of_the_whole(features):
    model = random_model(0, features)
    tokens, selections = random_tokens(model, 2, 9), [slice(-1, None), torch.tensor([0, 4])]
    parts = Interpreter(model.graph, model.weights, tokens).logits_at(selections)
    for rows, part in zip(selections, parts, strict=True):
        torch.testing.assert_close(part, logits(model, tokens)[:, rows])


@pytest.mark.parametrize("function", get_args(ops.IntegerFunction))
def test_integers_wrap_and_never_trap(function):
    edges = [0, 1, -1, 7, -7, 2**63 - 1, -(2**63)]
    pairs = list(itertools.product(edges, edges))
    expected = [(INTEGER_FUNCTIONS[function](a, b) + 2**63) % 2**64 - 2**63 for a, b in pairs]
    assert functions.INTEGER_FUNCTIONS[function](*torch.tensor(pairs).T).tolist() == expected


def test_an_index_that_is_not_a_number_reads_the_first_row():
    builder = GraphBuilder(4)
    index = builder.apply("log", builder.apply("sub", builder.add(ops.Tokens(())), builder.scalar(1)))
    row = builder.add(ops.Lookup((index,), builder.declare("table", (2, 3))))
    weights, tokens = {"table": torch.arange(6.0).view(2, 3)}, torch.tensor([0, 1, 10**6])
    assert Interpreter(builder.finish(row, row), weights, tokens).logits()[:, 0].tolist() == [0, 0, 3]


@pytest.mark.parametrize("place", ["embedding", "attention", "residual"])
def test_dropout_acts_in_each_place(place):
    model = random_model(0, [])
    tokens = random_tokens(model, 2, 9)
    dropped = Interpreter(
        model.graph, model.weights, tokens, dropout=ops.DropoutRates(**{place: 0.5})
    ).logits()
    assert (dropped - logits(model, tokens)).abs().max() > 0.1
