"""What an attention does to its scores is read by evaluating it, at the full context."""

from functools import partial

import pytest
import torch

from gptserve_model.importing.recording.tracing.tracer import trace
from tests.importing.recording.traced import traced_rightly
from tests.support.modules import ATTENTIONS, attention, built, with_random_weights
from tests.support.modules.stack import Stack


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
