"""Each operation as its docstring defines it, one token at a time, sharing no code with the interpreter."""

import math
import operator

import numpy as np

erf = np.vectorize(math.erf)
FUNCTIONS = {
    **{name: getattr(np, name) for name in "abs cos exp floor log round sin sqrt tanh".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("add", "maximum", "minimum", "equal", "less")},
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "erf": erf,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "where": np.where,
}
INTEGER_FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def clamp(number, size):
    return min(max(int(number), 0), size - 1)


class Formulas:
    """Each operation's method takes its node and the current token's inputs."""

    def __init__(self, graph, weights):
        self.graph = graph
        self.weights = {name: tensor.double().numpy().ravel() for name, tensor in weights.items()}
        self.views = {}
        self.history = []  # It has every node's value for each token so far.

    def logits(self, token):
        self.token = token
        self.history.append(values := [])
        for node in self.graph.nodes:
            result = getattr(self, node.op)(node, *(values[source] for source in node.inputs))
            values.append(np.asarray(result, dtype=float).ravel())
        return values[self.graph.logits]

    def matrix(self, view):
        if view not in self.views:
            places = view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)
            self.views[view] = self.weights[view.name][places].reshape(-1, view.shape[-1])
        return self.views[view]

    def vector(self, view, default=0):
        return self.matrix(view).ravel() if view else default

    def tokens(self, _):
        return self.token

    def positions(self, _):
        return len(self.history) - 1

    def scalar(self, node):
        return node.value

    def constant(self, node):
        return self.vector(node.vector)

    def dropout(self, _, x):
        return x

    def lookup(self, node, index):
        table = self.matrix(node.table)
        return table[clamp(index[0], len(table))]

    def integer_program(self, node, *inputs):
        numbers = [*(clamp(x[0], 2**24) for x in inputs), *node.constants]
        for step in node.steps:
            exact = INTEGER_FUNCTIONS[step.function](numbers[step.left], numbers[step.right])
            numbers.append((exact + 2**63) % 2**64 - 2**63)
        return clamp(numbers[-1], 2**24)

    def linear(self, node, x):
        return self.matrix(node.matrix) @ x + self.vector(node.bias)

    def select(self, node, *_):
        features = []
        for span in node.spans:
            if span.lag >= len(self.history):
                features += [0] * span.count
            else:
                source = self.history[-1 - span.lag][node.inputs[span.input]]
                features += [source[span.start + step * span.stride] for step in range(span.count)]
        return features

    def elementwise(self, node, *inputs):
        width = max(map(len, inputs))
        return FUNCTIONS[node.function](*(x.repeat(width // len(x)) for x in inputs))

    def reduce(self, node, x):
        return getattr(x.reshape(-1, node.size), node.function)(axis=1)

    def norm(self, node, x):
        groups = x.reshape(-1, node.size)
        groups = groups - groups.mean(1, keepdims=True) * node.centred
        normed = (groups / np.sqrt((groups**2).mean(1, keepdims=True) + node.eps)).ravel()
        return normed * np.resize(self.vector(node.gain, 1), len(x)) + np.resize(
            self.vector(node.bias), len(x)
        )

    def rotary(self, node, x):
        cosines, sines = np.split(self.matrix(node.table)[len(self.history) - 1], 2)
        heads = x.reshape(-1, node.head_size).copy()
        for pair, turn in enumerate(cosines + 1j * sines):
            a, b = (2 * pair, 2 * pair + 1) if node.interleaved else (pair, pair + len(sines))
            turned = (heads[:, a] + 1j * heads[:, b]) * turn
            heads[:, a], heads[:, b] = turned.real, turned.imag
        return heads

    def attention(self, node, queries, *_):
        seen = self.history[::-1][: node.window]  # A token's place in this is its distance.
        keys, values = (
            np.array([token[source].reshape(node.kv_heads, -1) for token in seen])
            for source in node.inputs[1:]
        )
        results = []
        for head, query in enumerate(queries.reshape(node.heads, -1)):
            kv_head = head * node.kv_heads // node.heads
            scores = keys[:, kv_head] @ query * node.scale
            if node.soft_cap:
                scores = node.soft_cap * np.tanh(scores / node.soft_cap)
            if node.distance_bias:
                scores += self.matrix(node.distance_bias)[head].take(range(len(seen)), mode="clip")
            sink = math.exp(self.vector(node.sinks)[head]) if node.sinks else 0
            results.append(np.exp(scores) @ values[:, kv_head] / (np.exp(scores).sum() + sink))
        return results

    def route(self, node, x):
        groups = x.reshape(-1, node.size)
        return [sorted(range(node.size), key=lambda at: (-group[at], at))[: node.count] for group in groups]

    def gather(self, node, x, indices):
        groups = x.reshape(-1, node.size)
        pairs = zip(groups, indices.reshape(len(groups), -1), strict=True)
        return [[group[clamp(index, node.size)] for index in named] for group, named in pairs]

    def expert_linear(self, node, x, chosen):
        rows = np.resize(x, (len(chosen), node.matrices[0].shape[-1]))
        experts = [clamp(index, len(node.matrices)) for index in chosen]
        return [
            self.matrix(node.matrices[expert]) @ row + self.vector(node.biases and node.biases[expert])
            for expert, row in zip(experts, rows, strict=True)
        ]
