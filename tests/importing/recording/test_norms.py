"""Hand-written norms become `Norm` nodes, and what is only like a norm does not."""

import pytest
import torch
from torch.nn import functional as F

from gptserve_model.graph.operations import Norm
from tests.importing.recording.blocks import SIZE, WIDTH, nodes, recognised, steps

EPS = 3e-5


def mean(x):
    return x.mean(-1, keepdim=True)


def variance(x, **options):
    return x.var(-1, keepdim=True, **options)


RMS_NORMS = {
    "rsqrt": lambda x: x * torch.rsqrt(mean(x.pow(2)) + EPS),
    "divided": lambda x: x / (EPS + mean(x * x)).sqrt(),
    "power": lambda x: (mean(x.square()) + EPS) ** -0.5 * x,
    "sum": lambda x: x * WIDTH**0.5 / torch.sqrt((x**2).sum(-1, keepdim=True) + EPS * WIDTH),
    "length": lambda x: x / torch.sqrt(x.norm(dim=-1, keepdim=True) ** 2 / WIDTH + EPS),
    "reciprocal": lambda x: x * (1 / torch.sqrt(mean(x.abs() ** 2) + EPS)).expand_as(x),
}
LAYER_NORMS = {
    "var": lambda x: (x - mean(x)) / torch.sqrt(variance(x, unbiased=False) + EPS),
    "two passes": lambda x: (x - mean(x)) * torch.rsqrt(mean((x - mean(x)) ** 2) + EPS),
    "one pass": lambda x: (x - mean(x)) * torch.rsqrt(mean(x * x) - mean(x) ** 2 + EPS),
}


@pytest.mark.parametrize("name", RMS_NORMS | LAYER_NORMS)
def test_each_spelling_is_one_node_with_its_gain_and_bias(name):
    graph = recognised(lambda m, x: m.gain * (RMS_NORMS | LAYER_NORMS)[name](x) + m.bias)
    assert steps(graph) == {"norm": 1}
    (norm,) = nodes(graph, Norm)
    assert (norm.size, norm.centred, norm.eps) == (WIDTH, name in LAYER_NORMS, pytest.approx(EPS))
    assert (norm.gain.name, norm.bias.name) == ("gain", "bias")


def test_the_gain_may_come_before_the_division():
    graph = recognised(
        lambda m, x: m.gain * (x - mean(x)) / (variance(x, correction=0) + EPS).sqrt() + m.bias
    )
    assert steps(graph) == {"norm": 1}


def test_an_unbiased_variance_is_a_norm_times_a_number():
    graph = recognised(lambda m, x: (x - mean(x)) / (variance(x) + EPS).sqrt() * m.gain)
    assert steps(graph) == {"norm": 1, "mul": 1}
    assert nodes(graph, Norm)[0].eps == pytest.approx(EPS * (WIDTH - 1) / WIDTH)


def test_a_unit_vector_times_the_root_of_the_width_is_an_rms_norm():
    assert steps(recognised(lambda m, x: F.normalize(x, dim=-1) * WIDTH**0.5 * m.gain)) == {"norm": 1}


def test_heads_share_one_gain():
    graph = recognised(
        lambda m, x: (RMS_NORMS["rsqrt"](x.unflatten(-1, (-1, SIZE))) * m.head_gain).flatten(2)
    )
    assert steps(graph) == {"norm": 1}
    (norm,) = nodes(graph, Norm)
    assert norm.size == norm.gain.size == SIZE


def test_a_gain_of_one_plus_a_parameter_stays_unfolded():
    graph = recognised(lambda m, x: RMS_NORMS["rsqrt"](x) * (1 + m.gain))
    assert steps(graph) == {"norm": 1, "constant": 1, "add": 1, "mul": 1}


def test_a_scaling_before_the_norm_leaves_epsilon_as_it_was_written():
    assert nodes(recognised(lambda m, x: RMS_NORMS["rsqrt"](x * 3)), Norm)[0].eps == EPS


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (mean(x * x).sqrt() + 1e-8),
        lambda x: (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-6),
        lambda x: x * mean(x * x).clamp(min=1e-6).rsqrt(),
        lambda x: x / (mean(x.abs()) + EPS),
        lambda x: x * torch.rsqrt(variance(x, unbiased=False) + EPS),
        lambda x: x * torch.rsqrt(mean(x[..., :-1] ** 2) + EPS),
        lambda x: x * (mean(x * x) + EPS) ** -0.4999,
    ],
    ids=["outside", "std", "floor", "absolute", "uncentred", "part", "power"],
)
def test_a_look_alike_is_no_norm(function):
    assert not nodes(recognised(lambda m, x: function(x)), Norm)
