"""Rotations in any spelling become `Rotary` nodes that share one narrow table."""

import pytest
import torch

from gptserve_model.graph.operations import Attention, Rotary
from tests.importing.recording.blocks import CONTEXT, SIZE, attend, heads, nodes, recognised, steps


def angles(x):
    return torch.arange(x.shape[-2])[:, None] * 100 ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])


def by_halves(x, sign=1, scale=1):
    a, b = x.chunk(2, -1)
    cos, sin = angles(x).cos() * scale, angles(x).sin() * scale * sign
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def by_quarter_turn(x, sign=-1):
    a, b = x.chunk(2, -1)
    doubled = angles(x).repeat(1, 2)
    return x * doubled.cos() + torch.cat([sign * b, a], -1) * doubled.sin()


def by_neighbours(x):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], angles(x).cos(), angles(x).sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def by_complex_numbers(x):
    turns = torch.polar(torch.ones_like(angles(x)), angles(x))
    return torch.view_as_real(torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2))) * turns).flatten(
        -2
    )


def by_matrices(x):
    cos, sin = angles(x).cos(), angles(x).sin()
    matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    return (matrices * x.unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2)


def rotated(turn):
    return recognised(lambda m, x: attend(turn(heads(m.q(x))), turn(heads(m.k(x))), heads(m.v(x))))


@pytest.mark.parametrize(
    ("turn", "interleaved", "turned"),
    [
        (by_halves, False, SIZE),
        (by_quarter_turn, False, SIZE),
        (lambda x: by_halves(x, sign=-1), False, SIZE),
        (lambda x: by_halves(x, scale=1.2), False, SIZE),
        (lambda x: by_halves(x) * 1.2, False, SIZE),
        (lambda x: by_quarter_turn(x / 3), False, SIZE),
        (by_neighbours, True, SIZE),
        (by_complex_numbers, True, SIZE),
        (by_matrices, True, SIZE),
        (lambda x: by_halves(torch.cat([x[..., ::2], x[..., 1::2]], -1)), False, SIZE),
        (lambda x: torch.cat([by_quarter_turn(x[..., :4]), x[..., 4:]], -1), False, 4),
        (lambda x: torch.cat([x[..., :2], by_neighbours(x[..., 2:])], -1), True, 6),
    ],
)
def test_each_spelling_is_one_node_that_attention_reads(turn, interleaved, turned):
    graph = rotated(turn)
    assert steps(graph) == {"linear": 3, "rotary": 2, "attention": 1}
    assert {(node.head_size, node.interleaved) for node in nodes(graph, Rotary)} == {(SIZE, interleaved)}
    assert [spec.shape for spec in graph.tensors.values() if not spec.trainable] == [(CONTEXT, turned)]
    assert [graph.nodes[x].op for x in nodes(graph, Attention)[0].inputs[:2]] == ["rotary", "rotary"]


def test_queries_and_keys_may_be_turned_before_they_are_split():
    def function(m, x):
        return attend(*by_halves(heads(torch.cat([m.q(x), m.k(x)], -1))).chunk(2, 1), heads(m.v(x)))

    assert steps(recognised(function)) == {"linear": 3, "rotary": 2, "attention": 1}


@pytest.mark.parametrize("turn", [by_halves, by_complex_numbers])
def test_a_norm_may_follow(turn):
    graph = rotated(lambda x: turn(x) / (turn(x).square().mean(-1, keepdim=True) + 1e-6).sqrt())
    assert steps(graph) == {"linear": 3, "rotary": 2, "norm": 2, "attention": 1}


@pytest.mark.parametrize(
    "turn",
    [
        lambda x: by_quarter_turn(x, sign=1),
        lambda x: by_quarter_turn(x, sign=-1.001),
        lambda x: x * angles(x).repeat_interleave(2, -1).cos() + x.roll(4, -1) * angles(x).repeat(1, 2).sin(),
    ],
    ids=["no minus", "skewed", "mixed layouts"],
)
def test_a_map_that_is_no_rotation_is_left_as_it_is(turn):
    assert not nodes(rotated(turn), Rotary)
