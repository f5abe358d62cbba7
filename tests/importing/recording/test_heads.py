"""Attention ends as one node, with each KV head once and its scale as a number."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.graph.operations import Attention
from tests.importing.recording.blocks import HEADS, SIZE, WIDTH, attend, heads, nodes, recognised, steps
from tests.importing.recording.test_rotary import by_halves


def layers(graph):
    return [(layer.heads, layer.kv_heads) for layer in nodes(graph, Attention)]


@pytest.mark.parametrize(
    ("repeat", "kv_heads"),
    [
        (lambda x: x[:, :2].repeat_interleave(2, 1), 2),
        (lambda x: x[:, :2].repeat(1, 2, 1, 1), 2),
        (lambda x: x[:, :1].expand_as(x), 1),
        (lambda x: x[:, [0, 0, 0, 1]], 4),
    ],
    ids=["neighbours", "tiled", "one", "uneven"],
)
@pytest.mark.parametrize("first", [True, False])
def test_repeated_heads_are_held_once(repeat, kv_heads, first):
    def function(m, x):
        def place(x):
            return by_halves(F.rms_norm(x, (SIZE,), m.head_gain))

        keys = place(repeat(heads(m.k(x)))) if first else repeat(place(heads(m.k(x))))
        return attend(place(heads(m.q(x))), keys, repeat(heads(m.v(x))))

    graph = recognised(function)
    assert layers(graph) == [(HEADS, kv_heads)]
    assert steps(graph) == {"linear": 3, "norm": 2, "rotary": 2, "attention": 1}


def test_shared_keys_with_their_own_values_are_not_shared_heads():
    graph = recognised(
        lambda m, x: attend(heads(m.q(x)), heads(m.k(x))[:, :2].repeat_interleave(2, 1), heads(m.v(x)))
    )
    assert layers(graph) == [(HEADS, HEADS)]


def test_numbers_on_queries_and_keys_go_into_the_scale():
    graph = recognised(lambda m, x: attend(heads(m.q(x) * 0.5), heads(m.k(x)) / 4, heads(m.v(x)), scale=3.0))
    assert steps(graph) == {"linear": 3, "attention": 1}
    assert nodes(graph, Attention)[0].scale == pytest.approx(3 / 8)


@pytest.mark.parametrize("factor", [nn.Parameter(torch.tensor(0.5)), -1.0])
def test_a_learned_or_negative_factor_stays_out_of_the_scale(factor):
    graph = recognised(lambda m, x: attend(heads(m.q(x) * m.factor), heads(x), heads(x)), factor=factor)
    assert nodes(graph, Attention)[0].scale == pytest.approx(SIZE**-0.5)


@pytest.mark.parametrize(("scales", "expected"), [([1, 1, 1, 1], [(4, 4)]), ([1, 2, 1, 1], [(1, 1), (3, 3)])])
def test_heads_that_are_modules_of_their_own_are_joined(scales, expected):
    def function(m, x):
        results = []
        for projection, scale in zip(m.projections, scales, strict=True):
            q, k, v = heads(projection(x)).split(1, 1)
            results.append(attend(by_halves(q), by_halves(k), v, scale=scale))
        return torch.cat(results, -1)

    graph = recognised(function, projections=nn.ModuleList(nn.Linear(WIDTH, 3 * SIZE) for _ in scales))
    assert sorted(layers(graph)) == expected
    assert steps(graph)["rotary"] == 2 * len(expected)
