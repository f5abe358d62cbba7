"""However an author sends tokens to experts, a graph sends every token to those that it chooses."""

from functools import partial

import pytest
import torch
from torch import nn

from gptserve_model.errors import RecordingError
from gptserve_model.graph.operations import ExpertLinear
from gptserve_model.importing.recording.tracing.tracer import trace
from tests.importing.recording.traced import nodes_of, traced_rightly
from tests.support.modules import EXPERTS, experts, with_random_weights
from tests.support.modules.stack import Stack


def one_layer(mixture, context=40):
    torch.manual_seed(0)
    return with_random_weights(Stack(nn.Identity, mixture, context, layers=1), context)


@pytest.mark.parametrize("name", EXPERTS)
def test_a_mixture_gives_its_modules_logits(name):
    traced_rightly(one_layer(EXPERTS[name].keywords["mlp"]))


@pytest.mark.parametrize(
    "mixture",
    [experts.WhereLoop, experts.MaskLoop, experts.UniqueLoop, experts.SortAndSplit, experts.DenseGates],
)
def test_a_loop_becomes_one_node_for_each_layer_of_all_its_experts(mixture):
    graph, _ = trace(one_layer(mixture))
    assert [[matrix.name for matrix in node.matrices] for node in nodes_of(graph, ExpertLinear)] == [
        [f"parts.1.experts.{expert}.{layer}.weight" for expert in range(experts.EXPERTS)]
        for layer in ("gate", "up", "down")
    ]


def test_more_experts_make_no_more_nodes():
    few, many = (traced_rightly(one_layer(partial(experts.WhereLoop, count), 96))[0] for count in (4, 32))
    assert len(few.nodes) == len(many.nodes)


def test_experts_may_be_chosen_by_a_hash_of_the_token():
    class Hashed(Stack):
        def forward(self, ids):
            x, chosen = self.tokens(ids).flatten(0, 1), ids.view(-1, 1) * 7 % experts.EXPERTS
            y = self.parts[1].mix(x, torch.ones(len(x), 1), chosen)
            return self.head(y).unflatten(0, ids.shape)

    graph, _ = traced_rightly(with_random_weights(Hashed(mlp=experts.WhereLoop, layers=1)))
    assert len(nodes_of(graph, ExpertLinear)) == 3


def test_a_capacity_that_drops_tokens_is_refused():
    class Limited(experts.Mixture):
        def mix(self, x, weights, chosen):
            y = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                rows = (chosen == number).any(-1).nonzero()[:10, 0]
                y[rows] += expert(x[rows])
            return y

    with pytest.raises(RecordingError, match="not all of those that chose an expert"):
        trace(one_layer(Limited))


def test_a_loop_over_more_experts_than_the_context_can_reach_is_refused():
    with pytest.raises(RecordingError, match="more experts than the context"):
        trace(one_layer(partial(experts.WhereLoop, 24), 8))
