"""Graphs that are well formed and nothing like a transformer: any node may read any other, at odd sizes."""

import random

import torch

from gptserve_model.config import GenerationDefaults
from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.model import Model

SIZES = (1, 1, 2, 3, 4, 8, 16, 17, 32, 33, 64, 130)  # These lie around the widths of vectors and panels.
MAX_WIDTH = 3000


def tangled_model(seed):
    tangle = _Tangle(seed)
    graph = tangle.graph()
    weights = {name: tangle.weights[name] for name in graph.tensors}
    return Model(f"tangle-{seed}", graph, weights, None, GenerationDefaults())


class _Tangle:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.choice, self.weights = self.random.choice, {}
        self.builder = GraphBuilder(self.choice([1, 5, 33, 70, 70, 70, 200]))
        self.add, self.widths = self.builder.add, self.builder.widths
        self.vocab_size, tokens = self.choice([1, 2, 7, 33, 100]), self.add(ops.Tokens(()))
        self.nodes = [
            tokens,
            self.add(ops.Positions(())),
            self.builder.scalar(0.5),
            self.add(ops.Constant((), self.tensor(self.size()))),
            self.add(ops.Lookup((tokens,), self.tensor(self.vocab_size, self.size()))),
        ]

    def graph(self):
        steps = [self.arithmetic, self.norm, self.attention, self.attention, self.shifts, self.experts]
        for _ in range(self.random.randrange(10)):
            x = self.any_node()
            self.nodes.append(self.choice(steps)(x if self.widths[x] <= MAX_WIDTH else self.of_width(8)))
        logits = self.of_width(self.vocab_size)
        return self.builder.finish(logits, self.choice([logits, self.any_node()]))

    def size(self):
        return self.choice(SIZES)

    def divisor(self, x):
        return self.choice([n for n in range(1, self.widths[x] + 1) if self.widths[x] % n == 0])

    def tensor(self, *shape):
        name = f"tensor.{len(self.weights)}"
        self.weights[name] = torch.randn(shape, generator=self.generator) / shape[-1] ** 0.5
        return self.builder.declare(name, shape)

    def maybe(self, *shape):
        return self.choice([None, self.tensor(*shape)])

    def any_node(self):
        return self.choice([self.nodes[-1], self.choice(self.nodes)])

    def of_width(self, width):
        fitting, x = [node for node in self.nodes if self.widths[node] == width], self.any_node()
        if fitting and self.random.random() < 0.5:
            return self.choice(fitting)
        if self.random.random() < 0.3:
            return self.add(ops.Select((x,), (ops.Span(0, 0, width, int(self.widths[x] >= width)),)))
        return self.add(ops.Linear((x,), self.tensor(width, self.widths[x]), self.maybe(width)))

    def arithmetic(self, x):
        x = self.builder.apply(self.choice(["add", "mul", "maximum"]), x, self.of_width(self.divisor(x)))
        reduced = self.add(ops.Reduce((x,), self.choice(["sum", "max"]), self.divisor(x)))
        return self.choice([x, reduced, self.builder.apply(self.choice(["gelu", "silu", "tanh"]), x)])

    def norm(self, x):
        size = self.divisor(x)
        gain, bias = (self.maybe(self.choice([size, self.widths[x]])) for _ in range(2))
        return self.add(ops.Norm((x,), size, self.choice([False, True]), 0.01, gain, bias))

    def attention(self, _):
        kv_heads = self.choice([1, 1, 2, 5, 70])
        heads = kv_heads * self.choice([1, 1, 2, 9])
        key_size, value_size = (self.size() if heads < 20 else self.choice([1, 2, 3]) for _ in range(2))
        inputs = [self.of_width(n) for n in (heads * key_size, kv_heads * key_size, kv_heads * value_size)]
        if key_size > 1 and self.random.random() < 0.6:
            table = self.tensor(self.builder.context, 2 * self.random.randint(1, key_size // 2))
            for place in self.choice([[0], [1], [0, 1], [0, 1]]):
                inputs[place] = self.add(ops.Rotary((inputs[place],), key_size, table, self.size() < 8))
        cap, window = self.choice([None, 2.0]), self.choice([None, 1, 2, 31, 32, 33, 2**24])
        bias, sinks = self.maybe(heads, self.size()), self.maybe(heads)
        return self.add(ops.Attention(tuple(inputs), heads, kv_heads, 0.05, cap, window, bias, sinks))

    def shifts(self, x):
        spans = []
        for _ in range(self.random.randint(1, 3)):
            start = self.random.randrange(self.widths[x])
            count, lag = self.random.randint(1, self.widths[x] - start), self.choice([0, 1, 2, 33, 100])
            spans.append(ops.Span(0, start, count, self.choice([0, 1]), lag))
        return self.add(ops.Select((x,), tuple(spans)))

    def experts(self, _):
        experts, outputs, inputs = self.choice([1, 2, 5, 40]), self.size(), self.size()
        count = self.random.randint(1, min(experts, 6))
        # Scores that are computed could tie to within rounding, and then either choice would be right.
        scores = self.add(ops.Lookup((self.nodes[0],), self.tensor(self.vocab_size, experts)))
        chosen = self.add(ops.Route((scores,), experts, count))
        matrices = tuple(self.tensor(outputs, inputs) for _ in range(experts))
        biases = self.choice([(), (self.tensor(outputs),) * experts])
        x = self.of_width(self.choice([inputs, count * inputs]))
        return self.add(ops.ExpertLinear((x, chosen), matrices, biases))
