"""A traced graph computes what its module does, and holds the module's own parameters."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import Dropout, DropoutRates, IntegerProgram, Linear, Lookup, Select
from gptserve_model.importing.recording.tracing.tracer import trace
from tests.importing.recording.traced import nodes_of, traced_rightly, with_part
from tests.support.modules import SHIFTS, WHOLE, built, with_random_weights
from tests.support.modules.stack import CONTEXT, HEAD_SIZE, VOCABULARY, WIDTH, Stack


@pytest.mark.parametrize("name", WHOLE | SHIFTS)
def test_a_graph_gives_its_modules_logits_from_the_modules_own_parameters(name):
    lm = built(name)
    graph, weights = traced_rightly(lm)
    parameters = dict(lm.module.named_parameters())
    assert {name for name, spec in graph.tensors.items() if spec.trainable} == set(parameters)
    assert all(weights[name].data_ptr() == parameter.data_ptr() for name, parameter in parameters.items())


@pytest.mark.parametrize("name", ["classic", "complex_rotary", "speedrun"])
def test_a_graph_has_its_modules_gradients(name):
    lm, ids = built(name), torch.arange(CONTEXT)[None]
    graph, weights = trace(lm)
    parameters = dict(lm.module.named_parameters())
    ours = Interpreter(graph, weights | parameters, ids).logits()
    actual, expected = (
        torch.autograd.grad(F.cross_entropy(logits[0], ids[0]), list(parameters.values()))
        for logits in (ours, lm.logits(ids))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_a_tied_head_reads_the_embedding_and_its_input_is_the_hidden_state():
    graph, _ = trace(built("classic"))
    head = graph.nodes[graph.logits]
    assert head.matrix == nodes_of(graph, Lookup)[0].table
    assert head.inputs == (graph.hidden,)


def test_the_hidden_state_is_found_behind_a_soft_cap_and_a_padded_vocabulary():
    graph, _ = trace(built("speedrun"))
    (head,) = (node for node in nodes_of(graph, Linear) if node.matrix.name == "head.weight")
    assert (graph.vocab_size, head.inputs) == (VOCABULARY, (graph.hidden,))


def test_dropout_keeps_its_places_and_rates():
    graph, _ = trace(built("classic"))
    assert graph.dropout == DropoutRates(embedding=0.1, attention=0.2, residual=0.3)
    assert [node.place for node in nodes_of(graph, Dropout)] == ["embedding"] + 4 * ["residual"]


def test_tables_are_held_once_without_their_repeats_across_heads_and_layers():
    graph, _ = trace(built("complex_rotary"))
    tables = [spec.shape for spec in graph.tensors.values() if not spec.trainable]
    assert tables == 2 * [(CONTEXT, HEAD_SIZE // 2)]


def test_a_hash_of_two_tokens_is_one_program():
    assert len(nodes_of(trace(built("speedrun"))[0], IntegerProgram)) == 1


def test_a_convolution_reads_its_lags_with_no_case_for_the_first_tokens():
    graph, _ = trace(built("dilated"))
    assert {span.lag for node in nodes_of(graph, Select) for span in node.spans} == {0, 2, 4}
    assert not any(getattr(node, "function", None) == "where" for node in graph.nodes)


INDICES = {
    "negative on the way": lambda ids: (ids - 30) // 7 % 11,
    "wrapping int32": lambda ids: (ids.int() * 1_234_567_891 % 47).long(),
    "shifts and masks": lambda ids: (ids << 2 | 1) >> 1 & 31,
    "a shifted hash": lambda ids: (F.pad((ids * 2**40 + 3) % 43, (1, -1)) + ids) % 50,
    "by position": lambda ids: (ids + torch.arange(ids.shape[1])) % 50,
    "through a table": lambda ids: torch.arange(49, -1, -1)[ids],
    "clamped": lambda ids: torch.where(ids < 5, 0, ids).clamp(max=40),
}


@pytest.mark.parametrize("name", INDICES)
def test_indices_computed_from_tokens_are_exact(name):
    class Indexed(Stack):
        def forward(self, ids):
            return super().forward(INDICES[name](ids))

    traced_rightly(with_random_weights(Indexed(layers=0)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


def logged(layer, x):
    layer.notes = {"mean": round(x.mean().item() * 100, 2), "spectrum": torch.linalg.svdvals(x)}
    return x if x.isfinite().all() and not x.isnan().any() else -x


def written_in_place(layer, x):
    y = x.clone()
    half = y[..., ::2]
    half *= layer.bias[:12]
    torch.add(x[..., :3], 1, out=y[..., 1:7:2])
    return y.unsqueeze_(0).squeeze_(0).clamp_(max=1)


def balanced(layer, x):
    """It evens out a matrix's rows and columns in more steps than Python's stack has frames."""
    logs = layer.weight
    for _ in range(60):
        logs = logs.log_softmax(0).log_softmax(1)
    return x @ logs.exp()


PARTS = {
    "a matrix from a long iteration": balanced,
    "activations": lambda _, x: (
        F.mish(x) + F.elu(x) + F.selu(x) + F.celu(x, 2) + F.softplus(x, 2) + F.logsigmoid(x)
    ),
    "piecewise": lambda _, x: (
        F.leaky_relu(x) + F.hardswish(x) + F.relu6(x) + F.hardsigmoid(x) + F.softsign(x)
    ),
    "prelu": lambda layer, x: F.prelu(x.flatten(0, 1), layer.bias).view(x.shape),
    "powers": lambda _, x: x.abs() ** 1.5 + 2**x + (x * x + 1) ** -2 + x.expm1() + x.abs().log1p() + x.sinh(),
    "rounding": lambda _, x: x.round() + x.ceil() + x.trunc() + x.sign() + x.long() + x % 2 + x.fmod(2),
    "truths": lambda _, x: x * ((x > 0) & ~(x >= 1) | (x <= -1) ^ (x != 0)) + x.log().nan_to_num(3),
    "moments": lambda _, x: (
        x.var(-1, False, True) * x + x.amin(-1, True) + x.logsumexp(-1, True) + x.norm(1, -1, True)
    ),
    "groups": lambda layer, x: F.group_norm(x.flatten(0, 1), 3, layer.bias, layer.weight[0]).view(x.shape),
    "running statistics": lambda layer, x: (
        F.batch_norm(x.mT, layer.bias.detach(), torch.ones(WIDTH), layer.weight[1]).mT
    ),
    "a computed gain": lambda layer, x: F.layer_norm(x, (WIDTH,), 1 + layer.bias, layer.weight[:, 0]),
    "rearranged": lambda _, x: torch.cat(x.flip(-1).roll(5, -1).tensor_split([3, 10], -1)[::-1], -1),
    "a matrix on the left": lambda layer, x: (layer.weight @ x.mT).mT,
    "a vector": lambda layer, x: x * (x @ layer.bias)[..., None],
    "a token's own matrices": lambda _, x: ((m := x.unflatten(-1, (4, 6))) @ m.mT @ m).flatten(2),
    "a low-rank update": lambda layer, x: F.linear(x, layer.weight + layer.weight[:, :2] @ layer.weight[:2]),
    "a table from numpy": lambda _, x: (
        x * torch.from_numpy(torch.arange(x.shape[1] * 1.0).numpy() ** 0.5)[:, None]
    ),
    "a parameter in numpy": lambda layer, x: x * float(layer.bias.detach().numpy()[0]),
    "a function of its own": lambda layer, x: Doubled.apply(layer(x)),
    "what is only logged": logged,
    "writes in place": written_in_place,
    "another tensor's memory": lambda layer, x: torch.empty(0).set_(torch.stack([x, layer(x)])[1:]).sum(0),
}


@pytest.mark.parametrize("name", PARTS)
def test_torchs_operations_keep_their_meaning(name):
    traced_rightly(with_part(PARTS[name]))


@pytest.mark.parametrize("order", [1, 2])
def test_an_embedding_with_a_max_norm_has_its_long_rows_shortened(order):
    module = Stack(layers=0)
    lm = with_random_weights(module)
    lengths = module.tokens.weight.norm(order, dim=1)
    module.tokens.max_norm, module.tokens.norm_type = lengths.median().item(), order
    traced_rightly(lm)


def test_half_precision_inside_a_module_is_recorded_as_float32():
    def rounded(layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x.half()).float()

    traced_rightly(with_part(rounded), with_part(lambda layer, x: layer(x)).logits)


def test_the_module_is_left_as_it_was_found():
    class Keeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(1, CONTEXT, WIDTH))
            self.seen, self.calls = [], 0

        def forward(self, x):
            self.cache[:, : x.shape[1]] = x
            self.seen.append(x)
            self.calls, self.last = self.calls + 1, x
            return self.cache[:, : x.shape[1]]

    lm = with_random_weights(Stack(Keeping, layers=1))
    trace(lm)
    part = lm.module.parts[0]
    assert (part.seen, part.calls, hasattr(part, "last"), bool(part.cache.any())) == ([], 0, False, False)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_table_that_the_trace_leaves_in_a_global_cache_still_works():
    ramp = functools.cache(lambda length: torch.arange(length)[:, None] / 10)
    lm = with_part(lambda _, x: x * ramp(x.shape[1]))
    traced_rightly(lm)
    traced_rightly(lm, with_part(lambda _, x: x * torch.arange(CONTEXT)[:, None] / 10).logits)
