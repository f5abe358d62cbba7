"""What a module does only for some tokens or some lengths is recorded rightly, or the module is refused."""

import linecache
import logging
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.errors import RecordingError
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import ExpertLinear
from gptserve_model.importing.recording.checking.check import check
from gptserve_model.importing.recording.record import record
from gptserve_model.importing.recording.tracing.tracer import trace
from gptserve_model.language_module import LanguageModule
from tests.importing.recording.blocks import nodes

VOCABULARY, WIDTH, RARE = 5000, 8, 777  # The tracer's example has no id this low.


class Quirky(nn.Module):
    """`quirk(self, ids, x)` comes between the embedding and the head."""

    def __init__(self, quirk, experts=4, vocabulary=VOCABULARY):
        super().__init__()
        torch.manual_seed(0)
        self.quirk = quirk
        self.embedding, self.head = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary)
        self.router = nn.Linear(WIDTH, experts)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts))
        self.register_buffer("is_special", torch.arange(vocabulary) == RARE)

    def forward(self, ids):
        return self.head(self.quirk(self, ids, self.embedding(ids)))


def recorded(module, context=24):
    return record(LanguageModule(module.eval(), module, module.head.out_features, context))


def assert_right(module, recording, ids):
    with torch.no_grad():
        actual = Interpreter(recording.graph, recording.weights, ids).logits()
        torch.testing.assert_close(actual, module(ids), atol=1e-5, rtol=1e-5)


def doubling_rows(m, ids, x):
    x[m.is_special[ids]] *= 2
    return x


def nested(m, ids, x):
    if m.is_special[ids].any():
        m.seen = True
        if m.is_special[ids - 1].any():
            return x + 1
    return x


def at_the_first_special(m, ids, x):
    if m.is_special[ids].any():
        return x * m.is_special[ids].nonzero()[0, 1]
    return x


@pytest.mark.parametrize(
    ("quirk", "code"),
    [
        (lambda m, ids, x: x + 1 if RARE in ids.flatten().tolist() else x, "tolist"),
        (lambda m, ids, x: x + int((ids.numpy() == RARE).any()), "numpy"),
        (lambda m, ids, x: x + 1 if ids[0, 0].item() == RARE else x, "item"),
        (lambda m, ids, x: x + 1 if m.is_special[ids].any() else x, "is_special"),
        (lambda m, ids, x: x + 1 if ((ids[:, 1:] == 8) & (ids[:, :-1] == 9)).any() else x, "== 9"),
        (lambda m, ids, x: x + 1 if (ids == RARE).sum().item() > 10 else x, "sum()"),
        (lambda m, ids, x: x.clamp(-50, 50) if -x.min().item() > 50 else x, "min()"),
        (lambda m, ids, x: x / 2 if math.sqrt(x.square().max().item()) > 50 else x, "sqrt"),
        (lambda m, ids, x: x / 2 if float(x.min().item()) < -50 else x, "float"),
        (doubling_rows, "*= 2"),
        (nested, "ids - 1"),
        (at_the_first_special, "any()"),
    ],
    ids=range(12),
)
def test_a_branch_that_no_sample_takes_is_refused_at_its_line(quirk, code):
    with pytest.raises(RecordingError, match="what the model does next depends on") as caught:
        recorded(Quirky(quirk))
    assert code in linecache.getline(__file__, int(re.search(r"\.py:(\d+): ", str(caught.value))[1]))


def mixture(m, x, keep=lambda rows: rows):
    flat, result = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1)
    weights, chosen = m.router(flat).softmax(-1).topk(1)
    for number, expert in enumerate(m.experts):
        rows = keep((chosen[:, 0] == number).nonzero()[:, 0])
        result[rows] += expert(flat[rows]) * weights[rows]
    return result.view_as(x)


def guarded(m, ids, x):
    assert ids.min().item() >= 0
    if ids.max() >= VOCABULARY:
        raise IndexError("an id is too large")
    if m.is_special[ids].any():
        m.specials_seen = m.is_special[ids].sum().item()
    m.perplexity = math.exp(x.mean().item())
    return mixture(m, x)


def hashed(m, ids, x):
    result = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        if (mine := ids % len(m.experts) == number).any():
            result[mine] = expert(x[mine])
    return result


@pytest.mark.parametrize("quirk", [guarded, hashed])
def test_assertions_counters_and_routing_by_a_hash_are_recorded(quirk):
    module = Quirky(quirk)
    assert_right(module, recorded(module), torch.tensor([[RARE, 5, RARE, 4998, 0]]))


@pytest.mark.parametrize(
    "also",
    [lambda m, ids, weights: ~m.is_special[ids], lambda m, ids, weights: weights > 1e-3],
    ids=["id", "weight"],
)
def test_a_rare_condition_inside_an_experts_mask_is_refused(also):
    def skipping(m, ids, x):
        weights, chosen = (each[..., 0] for each in m.router(x).softmax(-1).topk(1))
        result = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            mine = (chosen == number) & also(m, ids, weights)
            result[mine] += expert(x[mine]) * weights[mine, None]
        return result

    with pytest.raises(RecordingError, match="depends on which tokens"):
        recorded(Quirky(skipping))


@pytest.mark.parametrize("is_rare", [lambda m, ids: ids == RARE, lambda m, ids: m.is_special[ids]])
def test_an_id_that_the_module_singles_out_is_compared_however_many_experts_it_has(is_rare):
    module = Quirky(lambda m, ids, x: mixture(m, x * is_rare(m, ids)[..., None]), experts=16)
    lm, compared = LanguageModule(module.eval(), module, VOCABULARY, 32), []
    graph, weights = trace(lm)
    module.register_forward_pre_hook(lambda _, inputs: compared.append(inputs[0].unique().tolist()))
    check(lm, graph, weights)
    assert [RARE] in compared


def test_a_capacity_that_random_tokens_never_reach_is_refused():
    module = Quirky(lambda m, ids, x: mixture(m, x, lambda rows: rows[:400]), experts=8, vocabulary=50)
    with pytest.raises(RecordingError, match=r"from position 400 of \d+ tokens that are all the same"):
        recorded(module, 512)


@pytest.mark.parametrize(
    "keep",
    [lambda weights, hits: hits.cumsum(1) <= 200, lambda weights, hits: weights > -20],
    ids=["capacity", "threshold"],
)
def test_a_gate_that_seldom_closes_stays_in_the_recognised_graph(keep, caplog):
    def gated(m, ids, x):
        weights, chosen = m.router(x).max(-1, keepdim=True)
        hits = F.one_hot(chosen[..., 0], len(m.experts))
        gates = weights * (hits * keep(weights, hits))
        return sum(gates[..., number, None] * expert(x) for number, expert in enumerate(m.experts))

    module = Quirky(gated)
    module.router.weight.data[:, 0] = 1
    module.embedding.weight.data[RARE, 0] = -30
    recording = recorded(module, 300)
    assert nodes(recording.graph, ExpertLinear)
    assert not [entry for entry in caplog.records if entry.levelno >= logging.WARNING]
    assert_right(module, recording, torch.full((1, 300), RARE))


def windowed(window):
    def attend(m, ids, x):
        distances = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, (distances >= 0) & (distances < window(x.shape[1])))

    return attend


def squeezed_after(start):
    def add_positions(m, ids, x):
        places = torch.arange(x.shape[1]).float()
        return x + (places + (places - start).relu() / x.shape[1]).sin()[:, None]

    return add_positions


@pytest.mark.parametrize(
    ("quirk", "context"),
    [
        (windowed(lambda length: 140 if length > 256 else length), 512),
        (windowed(lambda length: max(140, length // 2)), 512),
        (lambda m, ids, x: x * 2 if 256 < x.shape[1] <= 512 else x, 1024),
        (squeezed_after(300), 512),
        (squeezed_after(2500), 4096),
    ],
    ids=["window if long", "half as a window", "middle", "late positions", "very late positions"],
)
def test_what_follows_the_length_only_in_some_range_is_refused(quirk, context):
    with pytest.raises(RecordingError, match=r"differs from the module|depends on the total length"):
        recorded(Quirky(quirk, vocabulary=50), context)
