"""A refusal names the operation, the author's line, and what about it no graph can hold."""

import linecache
import re

import pytest
import torch
from torch.nn import functional as F

from gptserve_model.errors import RecordingError
from gptserve_model.importing.recording.record import record
from gptserve_model.importing.recording.tracing.tracer import trace
from tests.importing.recording.traced import with_part
from tests.support.modules import built


def refusal(lm):
    """The operation, the text of the line, and the reason."""
    with pytest.raises(RecordingError) as caught:
        trace(lm)
    operation, file, line, reason = re.fullmatch(
        r".*? `(.+?)` at (.+?):(\d+): (.+)", str(caught.value)
    ).groups()
    return operation, linecache.getline(file, int(line)), reason


@pytest.mark.parametrize(
    ("name", "operation", "code", "reason"),
    [
        ("gru", "gru", "super().forward(x)", "recurrence"),
        ("scan", "tanh", "states[-1]", "recurrence"),
        ("running_mean", "cumsum", "x.cumsum(1)", "cumulative sum"),
        ("linear_attention", "matmul", ".tril() @ v", "not a softmax"),
        ("chunked", "scaled_dot_product_attention", "blocks[:, None]", "a window and a bias by distance"),
        ("fixed_mixing", "matmul", "softmax(-1) @ x", "sums over tokens"),
        ("unmasked", "scaled_dot_product_attention", "(q, k, v)", "not causal"),
        ("pooled", "mean", "x.mean(1", "reduces over tokens"),
        ("centred_convolution", "conv1d", "super().forward(x.mT)", "not causal"),
        ("expert_choice", "topk", ".topk(", "tokens choose among tokens"),
    ],
)
def test_mixing_of_tokens_that_no_graph_has_is_named(name, operation, code, reason):
    found = refusal(built(name))
    assert found[0] == operation
    assert code in found[1]
    assert reason in found[2]


@pytest.mark.parametrize(
    ("part", "code", "reason"),
    [
        (lambda _, x: x if x.mean() > 0 else -x, "x.mean() > 0", "values of activations"),
        (lambda _, x: x if 2 * x.max().item() > 1 else -x, "item() > 1", "values of activations"),
        (lambda _, x: x / x.std().item(), "x.std()", "computed from activations"),
        (lambda _, x: x + torch.randn(x.shape), "randn", "random"),
        (lambda _, x: x + torch.randn_like(x), "randn_like", "random"),
        (lambda _, x: F.dropout(x), "F.dropout", "even in eval mode"),
        (lambda _, x: torch.lgamma(x), "lgamma", "no such function"),
        (lambda _, x: x.flip(1) * x, "flip", "not causal"),
        (lambda _, x: x[:, :1] * x, "x[:, :1]", "not a fixed number of positions back"),
        (lambda _, x: x.view(7, 7), "x.view", "RuntimeError"),
        (lambda layer, x: layer.missing, "layer.missing", "AttributeError"),
    ],
)
def test_other_faults_are_named_too(part, code, reason):
    _, line, found = refusal(with_part(part))
    assert code in line
    assert reason in found


def test_a_loop_over_a_long_context_is_cut_short(monkeypatch):
    monkeypatch.setattr("gptserve_model.importing.recording.tracing.tracer.SPARE_CALLS", 0)
    assert "loop over the tokens" in refusal(built("scan", context=100_000))[2]


def test_a_module_whose_prefix_depends_on_the_total_length_is_refused():
    def stretched(_, x):
        return x * (torch.arange(x.shape[1])[:, None] / max(x.shape[1], 16)).cos()

    with pytest.raises(RecordingError, match="depends on the total length"):
        record(with_part(stretched))
