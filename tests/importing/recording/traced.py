"""Compares a traced graph with its module."""

import torch
from torch import nn

from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.recording.tracing.tracer import trace
from tests.support.modules import with_random_weights
from tests.support.modules.stack import CONTEXT, WIDTH, Stack


def traced_rightly(lm, logits=None):
    """The graph and its weights, once they have given the module's logits on two rows of other tokens."""
    graph, weights = trace(lm)
    ids = torch.randint(lm.vocab_size, (2, lm.context), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = (logits or lm.logits)(ids)
        actual = Interpreter(graph, weights, ids).logits()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))
    return graph, weights


def nodes_of(graph, kind):
    return [node for node in graph.nodes if isinstance(node, kind)]


def with_part(function, context=CONTEXT):
    """A model of one layer that is `function(layer, x)`, where the layer is a square `nn.Linear`."""

    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return function(self.layer, x)

    torch.manual_seed(0)
    return with_random_weights(Stack(Part, nn.Identity, context, layers=1), context)
