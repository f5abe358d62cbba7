"""The check, on a small module and a graph of it that is written by hand."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.errors import RecordingError
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.operations import (
    Attention,
    ExpertLinear,
    Linear,
    Lookup,
    Norm,
    Route,
    Tokens,
    View,
)
from gptserve_model.importing.recording.checking.check import Mismatch, check
from gptserve_model.importing.recording.checking.following import FollowingInterpreter
from gptserve_model.importing.recording.checking.locating import first_difference
from gptserve_model.language_module import LanguageModule

VOCABULARY, WIDTH, EXPERTS = 3000, 16, 4


class Mixer(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window, self.qkv = window, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        places = torch.arange(x.shape[1])
        mask = (places <= places[:, None]) & (places > places[:, None] - self.window)
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), mask)


class Small(nn.Module):
    def __init__(self, window=10**6, quirk=lambda ids, x: x, nudge=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.quirk, self.nudge = quirk, nudge
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, 1e-5, False)
        self.mixer, self.router = Mixer(window), nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.norm(self.quirk(ids, self.embedding(ids) * 0.5))
        chosen = (self.router(x) + self.nudge * torch.arange(EXPERTS)).topk(1).indices
        x = (self.experts[chosen[..., 0]] @ x[..., None])[..., 0]
        return self.head(x + self.mixer(x))


def graph_for(module, context=300, window=None):
    builder = GraphBuilder(context)
    views = {name: builder.declare(name, weight.shape) for name, weight in module.named_parameters()}

    def linear(x, name):
        return builder.add(Linear((x,), views[f"{name}.weight"], views[f"{name}.bias"]))

    x = builder.add(Lookup((builder.add(Tokens(())),), views["embedding.weight"]))
    x = builder.add(Norm((builder.apply("mul", x, builder.scalar(0.5)),), WIDTH, False, 1e-5))
    chosen = builder.add(Route((linear(x, "router"),), EXPERTS, 1))
    matrices = tuple(View("experts", (WIDTH, WIDTH), (WIDTH, 1), e * WIDTH**2) for e in range(EXPERTS))
    x = builder.add(ExpertLinear((x, chosen), matrices))
    qkv = tuple(builder.slice(linear(x, "mixer.qkv"), part * WIDTH, WIDTH) for part in range(3))
    hidden = builder.apply("add", x, builder.add(Attention(qkv, 1, 1, WIDTH**-0.5, window=window)))
    return builder.finish(linear(hidden, "head"), hidden)


def arguments(module, graph=None):
    graph = graph or graph_for(module)
    return LanguageModule(module.eval(), module, VOCABULARY, graph.context), graph, module.state_dict()


def changed(graph, kind, **fields):
    nodes = tuple(replace(node, **fields) if isinstance(node, kind) else node for node in graph.nodes)
    return replace(graph, nodes=nodes)


def test_a_right_graph_is_compared_over_the_whole_context():
    length, error = check(*arguments(Small()))
    assert length == 300
    assert error < 1e-5


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(Norm, {"eps": 1e-6}), (Attention, {"scale": 0.2501}), (Attention, {"soft_cap": 50.0})],
)
def test_a_slightly_wrong_graph_fails(kind, fields):
    module = Small()
    with pytest.raises(Mismatch):
        check(*arguments(module, changed(graph_for(module), kind, **fields)))


@pytest.mark.parametrize(
    "quirk",
    [
        lambda ids, x: x * 2 + 1 if (ids == 1234).any() else x,
        lambda ids, x: x + 1 if ids[0, 0].item() == 0 else x,
        lambda ids, x: x + 1 if VOCABULARY - 1 in ids.flatten().tolist() else x,
        lambda ids, x: x + 1 if (ids[:, 1:] == ids[:, :-1]).any() else x,
        lambda ids, x: x + 1 if ids.shape[1] == 1 else x,
        lambda ids, x: x + 1 if ids.shape[1] > 256 else x,
        lambda ids, x: (x + x.mean(0)) / 2,
        lambda ids, x: x + 1e-3 * F.pad(x, (0, 0, -1, 1)),
        lambda ids, x: x * torch.nan,
    ],
    ids=["eos", "first id", "last id", "repeat", "one token", "long", "rows", "future", "nan"],
)
def test_what_a_trace_could_miss_is_caught(quirk):
    with pytest.raises(Mismatch):
        check(*arguments(Small(quirk=quirk)))


def test_a_missed_window_is_reported_with_its_position_and_its_submodule():
    given = arguments(Small(window=200))
    with pytest.raises(Mismatch, match="from position 200 of ") as caught:
        check(*given)
    place = first_difference(*given, caught.value.tokens, caught.value.row, caught.value.position)
    assert place == f"mixer (Mixer.forward at {__file__}:{Mixer.forward.__code__.co_firstlineno})"


def test_a_window_is_compared_past_its_end_however_late_that_is():
    module = Small(window=2100)
    assert 2100 < check(*arguments(module, graph_for(module, 8192, window=2100)))[0] < 2200
    with pytest.raises(Mismatch, match="from position 2,100 "):
        check(*arguments(module, graph_for(module, 8192, window=2101)))


def test_a_module_that_takes_one_row_and_no_single_token_passes():
    def quirk(ids, x):
        assert ids.shape[0] == 1 < ids.shape[1]
        return x

    assert check(*arguments(Small(quirk=quirk)))[0] == 300


def test_a_context_that_the_module_cannot_run_is_not_shortened():
    with pytest.raises(RecordingError, match="fails on 300 tokens"):
        check(*arguments(Small(quirk=lambda ids, x: x + torch.zeros(256, 1)[: ids.shape[1]])))


def test_a_half_precision_module_is_compared_in_float32_and_left_as_it_was():
    module = Small(quirk=lambda ids, x: x.bfloat16()).bfloat16()
    assert check(*arguments(module))[1] < 1e-5
    assert module.head.weight.dtype == torch.bfloat16


def test_a_near_tie_may_go_either_way_but_another_rule_may_not():
    module = Small(nudge=1e-6)
    # These tokens then score every expert alike, so the nudge alone decides.
    module.embedding.weight.data[1000:1010] = 0
    module.router.bias.data[:] = 1
    assert check(*arguments(module, graph_for(module, 1500)))[1] < 1e-5
    module.nudge = 1e-2
    with pytest.raises(Mismatch):
        check(*arguments(module, graph_for(module, 1500)))


def test_a_ranking_that_names_an_expert_twice_is_not_followed():
    builder = GraphBuilder(1)
    scores = builder.add(Lookup((builder.add(Tokens(())),), builder.declare("scores", (1, 3))))
    graph = builder.finish(builder.add(Route((scores,), 3, 2)), scores)
    interpreter = FollowingInterpreter(
        graph, {"scores": torch.tensor([[1.0, 3.0, 2.0]])}, torch.tensor([[0]]),
        rankings=[torch.tensor([1, 1])], module_shape=(1, 1),
    )  # fmt: skip
    assert interpreter.logits().tolist() == [[[1, 2]]]


def test_a_model_that_magnifies_rounding_passes():
    module = Small()
    module.mixer.qkv.weight.data[: 2 * WIDTH] *= 3
    module.mixer.qkv.bias.data[: 2 * WIDTH] += 100
    module.head.weight.data *= 10
    assert check(*arguments(module))[1] > 1e-3
