"""`record` from end to end."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from gptserve_model.errors import RecordingError
from gptserve_model.graph.operations import Norm, Rotary
from gptserve_model.importing.recording import record as recorder
from gptserve_model.importing.recording.record import record
from tests.importing.recording.blocks import HEADS, SIZE, Block, attend, heads, language_module, nodes
from tests.importing.recording.test_rotary import angles
from tests.support import modules


@pytest.mark.parametrize(
    "name",
    [
        name if name in modules.WHOLE else pytest.param(name, marks=pytest.mark.slow)
        for name in modules.RECORDABLE
    ],
)
def test_the_recognised_graph_of_each_module_passes(name, caplog):
    lm = modules.built(name)
    recording = record(lm)
    assert recording.tokens_compared == lm.context
    assert recording.error < 1e-4
    assert not [entry for entry in caplog.records if entry.levelno >= logging.WARNING]


def rotating(m, x):
    def turn(x):
        a, b = x.chunk(2, -1)
        cos, sin = angles(x).cos().to(x.dtype), angles(x).sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
    result = torch.zeros(x.shape, dtype=x.dtype)
    result += attend(turn(heads(m.q(x))), turn(heads(m.k(x))), heads(m.v(x)))
    return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_module_in_any_precision_is_recorded_with_its_tables_as_it_rounds_them(dtype):
    recording = record(language_module(Block(rotating).to(dtype)))
    assert recording.error < 1e-5
    table = recording.weights[nodes(recording.graph, Rotary)[0].table.name]
    assert torch.equal(table, table.to(dtype).float())


def test_the_rounding_of_a_bias_by_position_is_allowed_for():
    def alibi(m, x):
        places = torch.arange(x.shape[1])
        bias = torch.linspace(0.3, 0.9, HEADS)[:, None, None] * places
        scores = heads(m.q(x)) @ heads(m.k(x)).mT / SIZE**0.5 + bias
        weights = F.softmax(scores.masked_fill(places > places[:, None], -torch.inf), -1)
        return (weights @ heads(m.v(x))).transpose(1, 2).flatten(2) * 4

    torch.manual_seed(0)
    assert record(replace(language_module(Block(alibi)), context=600)).error > 1e-5


def with_wrong_epsilon(graph, weights):
    wrong = tuple(replace(node, eps=1e-3) if isinstance(node, Norm) else node for node in graph.nodes)
    return replace(graph, nodes=wrong), weights


@pytest.mark.parametrize("fault", [with_wrong_epsilon, lambda graph, weights: 1 / 0])
def test_a_fault_in_recognition_leaves_the_raw_graph(fault, monkeypatch, caplog):
    recognise = recorder.recognise
    monkeypatch.setattr(recorder, "recognise", lambda *raw: fault(*recognise(*raw)))
    assert not nodes(record(language_module(Block(rotating))).graph, Norm)
    assert "bug in gptserve" in caplog.text


def test_a_branch_on_the_length_is_refused_with_its_place():
    lm = language_module(Block(lambda m, x: rotating(m, x) * (1.01 if x.shape[1] == 7 else 1)))
    with pytest.raises(RecordingError, match=r"position 0 of 7 tokens.*Block\.forward at .*blocks\.py:\d+"):
        record(lm)
