"""What an attention does to its scores is read by evaluating it, at the full context."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from gptserve_model.errors import RecordingError
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.recording.checking.check import check
from gptserve_model.importing.recording.record import record
from gptserve_model.importing.recording.tracing.tracer import trace
from tests.importing.recording.traced import traced_rightly
from tests.support.modules import ATTENTIONS, attention, built, padding, with_random_weights
from tests.support.modules.stack import HEAD_SIZE, HEADS, WIDTH, Stack


def first_layer(graph):
    return next(iter(graph.layers.values()))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_an_attention_gives_its_modules_logits(name):
    traced_rightly(built(name))


def test_a_scale_and_a_soft_cap_are_read_and_a_finite_mask_is_no_bias():
    layer = first_layer(trace(built("soft_cap"))[0])
    assert (layer.scale, layer.soft_cap) == (pytest.approx(0.3), 5)
    assert (layer.window, layer.distance_bias, layer.sinks) == (None, None, None)


@pytest.mark.parametrize("name", ["alibi", "alibi_by_key"])
def test_alibi_is_one_table_by_distance_however_it_is_written(name):
    graph, weights = trace(built(name))
    (table,) = {layer.distance_bias.name for layer in graph.layers.values()}
    assert torch.equal(weights[table], -attention.SLOPES[:, None] * torch.arange(graph.context))


def test_a_table_of_buckets_ends_at_the_last_bucket():
    assert first_layer(trace(built("buckets"))[0]).distance_bias.columns == 16


def test_sinks_are_their_authors_parameter():
    assert first_layer(trace(built("sinks"))[0]).sinks.name == "parts.0.sinks"


def test_a_zero_key_is_a_sink_and_widens_no_head():
    graph, weights = trace(built("zero_key"))
    layer = first_layer(graph)
    assert torch.equal(weights[layer.sinks.name], torch.zeros(HEADS))
    assert graph.widths[layer.inputs[1]] == WIDTH


@pytest.mark.parametrize("name", ["encoder_padding", "kept_keys"])
def test_padding_is_hidden_wherever_it_stands(name):
    lm = built(name)
    ids = torch.arange(10, 10 + lm.context).repeat(3, 1)
    ids[0, :5] = ids[1, 1::2] = ids[2, 7:] = padding.PADDING
    actual = Interpreter(*trace(lm), ids).logits()
    # With gradients on, torch's encoder stays off its fused path, which has no answer for leading padding.
    torch.testing.assert_close(actual, lm.logits(ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        (padding.FiniteMask, 1e-4),
        (padding.HugeAddedMask, 1e-4),
        (padding.TwoMasks, 1e-4),
        (padding.InfiniteMask, 1e-4),
        (padding.AddedMask, 5e-3),  # Beside 10,000, float32 keeps three decimals of a score.
    ],
)
def test_a_hand_written_mask_for_padding_gives_what_generation_gets(kind, tolerance):
    torch.manual_seed(0)
    lm = with_random_weights(kind())
    recording = record(lm)
    ids = torch.arange(10, 22).repeat(2, 1)
    ids[0, :4] = ids[1, 1::2] = padding.PADDING
    actual = Interpreter(recording.graph, recording.weights, ids).logits()
    expected = torch.stack([lm.logits(ids[:, : last + 1])[:, -1] for last in range(ids.shape[1])], 1)
    answered = ~expected.isnan()
    assert answered[:, 4:].all() and actual.isfinite().all()
    torch.testing.assert_close(actual[answered], expected[answered], rtol=0, atol=tolerance)


def test_a_wrong_answer_for_leading_padding_fails_the_check():
    torch.manual_seed(0)
    averaging, zeroing = with_random_weights(padding.FiniteMask()), with_random_weights(padding.KeptKeys())
    zeroing.module.load_state_dict(averaging.module.state_dict())
    zeroing.module.attend = partial(F.scaled_dot_product_attention, scale=1.0)
    with pytest.raises(RecordingError, match="from position 0 of"):
        check(averaging, *trace(zeroing))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(padding.FiniteMaskInAWindow, "whole window is padding"), (padding.KeptQueries, "more than hide")],
)
def test_a_mask_from_the_ids_that_does_more_than_hide_keys_is_refused(kind, reason):
    with pytest.raises(RecordingError, match=reason):
        trace(with_random_weights(kind()))


def test_two_attentions_whose_values_are_as_wide_as_the_context_are_not_taken_for_summed_scores():
    traced_rightly(built("differential", context=HEAD_SIZE))


@pytest.mark.slow
def test_a_late_window_is_read_at_a_context_whose_mask_would_not_fit_in_memory():
    context, window = 2**17, 70_001
    module = Stack(partial(attention.LateWindow, window), context=context, layers=1)
    assert first_layer(trace(with_random_weights(module, context))[0]).window == window


def test_a_window_that_covers_the_context_is_none():
    assert first_layer(trace(built("late_window", context=33))[0]).window is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_read_from_its_score_mod_and_mask_mod():
    import torch.nn.attention.flex_attention  # noqa: F401

    graph, _ = traced_rightly(with_random_weights(Stack(attention.Flex)))
    assert first_layer(graph).window == 7
