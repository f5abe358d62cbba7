"""Mixtures run only the experts that a token chose, however their author dispatches them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.graph.operations import ExpertLinear, Select
from tests.importing.recording.blocks import WIDTH, nodes, recognised, steps

CHOICES, INNER = 2, 12


class Expert(nn.Module):
    def __init__(self, activation=F.silu):
        super().__init__()
        self.activation, self.up, self.down = activation, nn.Linear(WIDTH, 2 * INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.activation(gate) * value)


def by_masks(m, x, weights, chosen):
    gates = [(weights * (chosen == e)).sum(-1, keepdim=True) for e in range(len(m.experts))]
    return sum(gate * expert(x) for gate, expert in zip(gates, m.experts, strict=True))


def scattered(m, x, weights, chosen):
    return x.new_zeros(len(x), len(m.experts)).scatter(1, chosen, weights)


def by_stacking(m, x, weights, chosen):
    outputs = torch.stack([expert(x) for expert in m.experts], 1)
    return (outputs * scattered(m, x, weights, chosen)[..., None]).sum(1)


def by_stacked_matrices(m, x, weights, chosen):
    outputs = F.gelu(x @ m.ups) @ m.downs
    return (outputs * scattered(m, x, weights, chosen).T[..., None]).sum(0)


def by_rows(m, x, weights, chosen):
    result = torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        rows, places = torch.where(chosen == e)
        result.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
    return result


def by_searching(m, x, weights, chosen):
    result = torch.zeros_like(x)
    for e in chosen.unique().tolist():
        rows = (chosen == e).any(-1).nonzero()[:, 0]
        places = (chosen == e)[rows].int().argmax(-1, keepdim=True)
        result.index_add_(0, rows, m.experts[e](x[rows]) * weights[rows].gather(-1, places))
    return result


def by_places(m, x, weights, chosen):
    result = torch.zeros_like(x)
    for place in range(CHOICES):
        for e, expert in enumerate(m.experts):
            mask = chosen[:, place] == e
            if mask.any():
                result[mask] += weights[mask, place, None] * expert(x[mask])
    return result


def by_copies(m, x, weights, chosen):
    copies = x.repeat_interleave(CHOICES, 0)
    results = torch.zeros_like(copies)
    for e, expert in enumerate(m.experts):
        results[chosen.flatten() == e] = expert(copies[chosen.flatten() == e])
    return (results.view(-1, CHOICES, WIDTH) * weights[..., None]).sum(1)


def by_indexing(m, x, weights, chosen):
    inner = (x[:, None, None] @ m.ups[chosen])[:, :, 0] + m.up_biases[chosen]
    return ((F.gelu(inner)[:, :, None] @ m.downs[chosen])[:, :, 0] * weights[..., None]).sum(1)


def mixture(dispatch, count=5, last=F.silu):
    def function(m, x):
        rows = x.flatten(0, 1)
        scores, chosen = m.router(rows).topk(CHOICES)
        return x + m.v(x) + dispatch(m, rows, scores.softmax(-1), chosen).view_as(x) * 1.5

    experts = nn.ModuleList([*(Expert() for _ in range(count - 1)), Expert(last)])
    ups, downs = (nn.Parameter(torch.randn(count, *shape) / 5) for shape in [(WIDTH, INNER), (INNER, WIDTH)])
    stacked = {"ups": ups, "downs": downs, "up_biases": nn.Parameter(torch.randn(count, INNER))}
    return recognised(function, router=nn.Linear(WIDTH, count), experts=experts, **stacked)


@pytest.mark.parametrize(
    "dispatch", [by_masks, by_stacking, by_stacked_matrices, by_rows, by_searching, by_places, by_copies]
)
def test_no_node_is_left_for_each_expert(dispatch):
    few, many = mixture(dispatch, 5), mixture(dispatch, 9)
    assert {len(node.matrices) for node in nodes(many, ExpertLinear)} == {9}
    assert steps(many)["linear"] == 2
    assert len(few.nodes) == len(many.nodes)


def test_biases_that_are_indexed_by_the_choice_go_into_the_experts():
    graph = mixture(by_indexing)
    assert [len(node.biases) for node in nodes(graph, ExpertLinear)] == [5, 0]
    assert max(len(node.spans) for node in nodes(graph, Select)) <= CHOICES


def test_a_gate_that_is_not_quite_zero_keeps_every_expert():
    def leaking(m, x, weights, chosen):
        gates = scattered(m, x, weights, chosen) + 1e-9
        return sum(gates[:, e, None] * expert(x) for e, expert in enumerate(m.experts))

    assert not nodes(mixture(leaking), ExpertLinear)


def test_experts_of_different_kinds_each_run_by_themselves():
    assert not nodes(mixture(by_masks, last=F.gelu), ExpertLinear)
