"""Writes an attention whose keys are fewer or more than the tokens so far, with a graph's own attention.

Both cases give each query and each key one more feature, whose product is added to the score.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.operations import Attention, Constant, Linear, Reduce
from gptserve_model.importing.recording.tracing.evaluation import locate, sample
from gptserve_model.importing.recording.tracing.formulas import Term, exp, log, where
from gptserve_model.importing.recording.tracing.scores import Hiding
from gptserve_model.importing.recording.tracing.tensors import Tensors
from gptserve_model.importing.recording.tracing.values import Indices, Unsupported, Value

HIDDEN_SCORE = -(2.0**15)  # This is the lowest power of two that a 16-bit KV cache holds.


@dataclass(frozen=True)
class Memory:
    """[heads, slots, size] keys and values that every token sees, and that are no token's own."""

    keys: Tensor
    values: Tensor
    learned: bool

    @classmethod
    def read(cls, keys: Value, key_rows: Indices, values: Value, value_rows: Indices) -> "Memory":
        """The [heads, slots] rows of a product's operands."""
        tensors, learned = [], False
        for vectors, rows in ((keys, key_rows), (values, value_rows)):
            indices = rows[..., None] * vectors.shape[-1] + np.arange(vectors.shape[-1])
            elements = torch.empty(indices.size)
            for which, source, places in locate(vectors, indices.ravel()):
                if source.from_tokens:
                    raise Unsupported(
                        "it computes keys or values that are no token's together with the tokens'"
                    )
                elements[which] = sample(Value.whole(source), places).float()
                learned |= source.from_parameters
            tensors.append(elements.view(indices.shape))
        return cls(tensors[0], tensors[1], learned)


def without_hidden_keys(builder: GraphBuilder, node: Attention, hidden: int, hiding: Hiding) -> Attention:
    """Their scores are lowered. Their values or keys are zeroed too, for a query that has no other key."""
    flag, (queries, keys, values) = Term(builder, hidden), node.inputs
    if hiding.blind_query_sees == "nothing":
        values = where(flag, 0, Term(builder, values)).node
    elif hiding.blind_query_sees == "all alike":
        keys = where(flag, 0, Term(builder, keys)).node
    node = replace(node, inputs=(queries, keys, values))
    return _adding_to_scores(builder, node, builder.scalar(1 / node.scale), (flag * HIDDEN_SCORE).node)


def with_memory(
    builder: GraphBuilder, tensors: Tensors, node: Attention, memory: Memory, bias: Tensor, learned_bias: bool
) -> int:
    """The memory's slots act as one sink, whose share of the weights goes to their own softmax of values."""
    heads, slots, size = memory.values.shape
    if not (memory.learned or memory.keys.any() or memory.values.any()):
        return builder.add(replace(node, sinks=tensors.computed("vector", bias.logsumexp(1), learned_bias)))

    def for_each_head(x: int, matrices: Tensor) -> Term:
        width = matrices.shape[2]
        views = [tensors.computed("matrix", matrix, memory.learned) for matrix in matrices]
        parts = [Linear((builder.slice(x, head * width, width),), view) for head, view in enumerate(views)]
        return Term(builder, builder.join([builder.add(part) for part in parts]))

    scores = for_each_head(node.inputs[0], memory.keys) * node.scale
    if bias.any():
        scores += Term(
            builder, builder.add(Constant((), tensors.computed("vector", bias.flatten(), learned_bias)))
        )
    top = Term(builder, builder.add(Reduce((scores.node,), "max", slots)))
    powers = exp(scores - top)
    total = Term(builder, builder.add(Reduce((powers.node,), "sum", slots)))
    remembered = for_each_head((powers / total).node, memory.values.mT)
    # A sink's score is a constant, so the tokens' scores are lowered by the memory's instead.
    one = builder.scalar(1)
    node = _adding_to_scores(builder, node, ((top + log(total)) / -node.scale).node, one)
    # A value of 1 for every token gives the share that the tokens took.
    inputs = (*node.inputs[:2], _extended(builder, node.inputs[2], one, heads))
    sinks = tensors.computed("vector", torch.zeros(heads), False)
    mixed = builder.features(builder.add(replace(node, inputs=inputs, sinks=sinks))).reshape(heads, -1, 3)
    attended, share = (Term(builder, builder.select(x.reshape(-1, 3))) for x in np.split(mixed, [size], 1))
    return (attended + (1 - share) * remembered).node


def _adding_to_scores(builder: GraphBuilder, node: Attention, of_query: int, of_key: int) -> Attention:
    if node.soft_cap is not None:
        raise Unsupported("it caps its scores, and its keys are not simply the tokens so far")
    queries, keys, values = node.inputs
    extended = _extended(builder, queries, of_query, node.heads), _extended(builder, keys, of_key, node.heads)
    return replace(node, inputs=(*extended, values))


def _extended(builder: GraphBuilder, vectors: int, extra: int, heads: int) -> int:
    """Each head's vector with one more feature. `extra` has one for each head, or one for all."""
    last = np.broadcast_to(builder.features(extra)[:, None], (heads, 1, 3))
    return builder.select(np.hstack([builder.features(vectors).reshape(heads, -1, 3), last]).reshape(-1, 3))
