"""Hand-written activations become one node, and arithmetic that does nothing goes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.graph.operations import ACTIVATIONS, Select
from tests.importing.recording.blocks import WIDTH, nodes, recognised, steps


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("gelu_tanh", lambda x: x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))) / 2),
        ("gelu_tanh", lambda x: x * torch.sigmoid(torch.tensor(8 / math.pi).sqrt() * (x + 0.044715 * x**3))),
        ("silu", lambda x: x * torch.sigmoid(x)),
        ("silu", lambda x: x / (1 + torch.exp(-x))),
        ("relu", lambda x: x.clamp(min=0)),
        ("relu", lambda x: torch.where(x > 0, x, 0)),
        ("relu2", lambda x: F.relu(x).square()),
        ("relu2", lambda x: x * F.relu(x)),
    ],
)
def test_each_spelling_is_one_node(name, function):
    assert steps(recognised(lambda m, x: function(x))) == {name: 1}
    assert steps(recognised(lambda m, x: function(x * 0.3) * m.v(x))) == {name: 1, "mul": 2, "linear": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * x**3))),
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x * torch.sigmoid(x.clamp(min=-10)),
        lambda x: torch.where(x > 0, x, 1e-4 * x),
        lambda x: x.clamp(min=1e-12).log(),
        lambda x: x.clamp(max=1e4) * (x > 0),
    ],
)
def test_a_look_alike_is_no_activation(function):
    assert steps(recognised(lambda m, x: function(x))).keys().isdisjoint(ACTIVATIONS)


def test_arithmetic_that_does_nothing_is_removed():
    def function(m, x):
        return torch.where(torch.ones(WIDTH) > 0, (1 * x + torch.zeros(WIDTH)) / 1 - 0, m.gain) * 4 / 4

    graph = recognised(function)
    assert steps(graph) == {}
    assert "gain" not in graph.tensors


def test_a_convolution_needs_no_span_for_each_feature():
    def function(m, x):
        return m.convolution(x.mT)[..., : x.shape[1]].mT

    graph = recognised(function, convolution=nn.Conv1d(WIDTH, WIDTH, 3, padding=2, groups=WIDTH))
    assert {len(node.spans) for node in nodes(graph, Select)} == {1}


def test_a_parameter_that_happens_to_be_one_is_kept():
    assert "ones" in recognised(lambda m, x: x * m.ones, ones=nn.Parameter(torch.ones(WIDTH))).tensors
