"""A language model around one function, so that a test can spell an operation as it likes."""

from collections import Counter

import torch
from torch import nn

from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import Elementwise
from gptserve_model.importing.recording.recognising.recognise import recognise
from gptserve_model.importing.recording.tracing.tracer import trace
from gptserve_model.language_module import LanguageModule

VOCABULARY, CONTEXT, WIDTH, HEADS, SIZE = 50, 24, 32, 4, 8


class Block(nn.Module):
    """`function(self, x)` maps [rows, tokens, WIDTH] to the same, and may use any of the parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.gain, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.head_gain = nn.Parameter(torch.randn(SIZE))
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, ids):
        return self.head(self.function(self, self.embedding(ids)))


def language_module(module):
    return LanguageModule(module.eval(), module, VOCABULARY, CONTEXT)


def recognised(function, **parts):
    """The recognised graph, which must give the module's logits."""
    torch.manual_seed(0)
    module = Block(function, **parts)
    graph, weights = recognise(*trace(language_module(module)))
    assert weights.keys() == graph.tensors.keys()
    ids = torch.randint(VOCABULARY, (2, CONTEXT))
    with torch.no_grad():
        torch.testing.assert_close(
            Interpreter(graph, weights, ids).logits(), module(ids), atol=2e-5, rtol=1e-5
        )
    return graph


def nodes(graph, kind):
    return [node for node in graph.nodes if isinstance(node, kind)]


def steps(graph):
    """How many nodes of each kind do any work between the embedding and the head."""
    names = Counter(node.function if isinstance(node, Elementwise) else node.op for node in graph.nodes)
    ends = Counter(["tokens", "lookup", "linear"])
    return {name: count for name, count in (names - ends).items() if name not in ("scalar", "select")}


def heads(x, size=SIZE):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def attend(q, k, v, **options):
    attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    return attended.transpose(1, 2).flatten(2)
