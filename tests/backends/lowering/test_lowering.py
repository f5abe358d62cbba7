"""A lowered program computes its model, and is as short as a hand-written one."""

from dataclasses import replace

import pytest
import torch

from gptserve.backends.lowering.buffers import reads
from gptserve.backends.lowering.lower import lower
from gptserve.backends.lowering.program import Attend, LoadLag, Matmul, RowProgram, StoreLag
from gptserve_model.config import GenerationDefaults
from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import features_at
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import Converted
from tests.support import graphs
from tests.support.models import BIASES, LLAMA, random_model


class Machine:
    """Follows a program literally, to a graph: a buffer is whichever node was last written to it."""

    def __init__(self, program):
        self.builder = GraphBuilder(program.graph.context, program.graph.tensors)
        self.contents, self.lagged = {}, {}
        for instruction in program.instructions:
            {RowProgram: self.row_program, Matmul: self.matmul, Attend: self.attend}[type(instruction)](
                instruction
            )
        self.graph = self.builder.finish(*[self.contents[program.logits]] * 2)

    def view(self, name):
        return ops.View.whole(name, self.builder.tensors[name].shape)

    def read(self, part):
        tensor = part.buffer.tensor
        whole = (
            self.builder.add(ops.Constant((), self.view(tensor))) if tensor else self.contents[part.buffer]
        )
        return self.builder.slice(whole, part.start, part.width)

    def apply(self, operation, *inputs):
        return self.builder.add(replace(operation, inputs=inputs)) if operation else inputs[0]

    def row_program(self, program):
        stored = {}
        for step in program.steps:
            assert step.target not in [part.buffer for part in step.inputs]
            assert program.rows == "samples" or "samples" not in [part.buffer.kind for part in step.inputs]
            inputs = [self.read(part) for part in step.inputs]
            if isinstance(step.operation, StoreLag):
                assert program.rows == "tokens"
                stored[step.operation.offset] = inputs[0]
                continue
            assert step.target.kind in ("local", program.rows)
            if isinstance(step.operation, LoadLag):
                source, lag = self.lagged[step.operation.offset], step.operation.lag
                result = self.builder.select(features_at(source, range(step.target.width), lag))
            else:
                result = self.apply(step.operation, *inputs)
            self.contents[step.target] = result
        self.lagged |= stored
        self.contents = {buffer: node for buffer, node in self.contents.items() if buffer.kind != "local"}

    def matmul(self, matmul):
        builder = self.builder
        assert {part.buffer.kind for part in reads(matmul)} == {matmul.target.kind}
        assert matmul.source.buffer != matmul.target
        x = self.apply(matmul.norm, self.read(matmul.source))
        matrices, biases = (tuple(map(self.view, names)) for names in (matmul.matrices, matmul.biases))
        if matmul.choices:
            y = builder.add(ops.ExpertLinear((x, self.read(matmul.choices)), matrices, biases))
        else:
            y = builder.add(ops.Linear((x,), *matrices, *biases))
        if matmul.gated:
            halves = torch.arange(builder.widths[y]).view(-1, 2, matrices[0].rows // 2).unbind(1)
            gate, up = (builder.select(features_at(y, half.numpy())) for half in halves)
            y = builder.apply("mul", builder.apply(matmul.activation, gate), up)
        elif matmul.activation:
            y = builder.apply(matmul.activation, y)
        self.contents[matmul.target] = (
            builder.apply("add", y, self.read(matmul.residual)) if matmul.residual else y
        )

    def attend(self, attend):
        assert {part.buffer.kind for part in reads(attend)} == {"tokens"}
        inputs = []
        for heads in (attend.queries, attend.keys):
            first, second = (heads.norm, heads.rotary)[:: 1 if heads.norm_first else -1]
            inputs.append(self.apply(second, self.apply(first, self.read(heads.source))))
        self.contents[attend.target] = self.apply(attend.attention, *inputs, self.read(attend.values))


def assert_lowers_rightly(model, interleaved=False):
    lowered, tokens = lower(model, interleaved), graphs.random_tokens(model, 30)
    expected = Interpreter(*model.for_serving(), tokens).logits()
    for graph in (Machine(lowered.program).graph, lowered.program.graph):
        logits = Interpreter(graph, Converted(lowered.tensors, torch.float32), tokens).logits()
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    return lowered


def of_kind(program, kind):
    return [instruction for instruction in program.instructions if isinstance(instruction, kind)]


@pytest.mark.parametrize("seed", range(48))
def test_random_graphs_keep_their_logits(seed):
    assert_lowers_rightly(graphs.random_model(seed), interleaved=seed >= 24)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("options", [BIASES, LLAMA | {"qk_norm": True, "kv_heads": 2}])
def test_a_usual_layer_is_four_matmuls_and_attention(options, interleaved):
    tokenizer = Tokenizer.from_characters("abc")
    program = assert_lowers_rightly(random_model(tokenizer, layers=3, **options), interleaved).program
    layer = [Matmul, Attend, Matmul, Matmul, Matmul]
    last = [Matmul, Attend, RowProgram, Matmul, Matmul, Matmul]
    assert [type(one) for one in program.instructions] == [RowProgram, *layer, *layer, *last, Matmul]
    assert [attend.projected for attend in of_kind(program, Attend)] == [True] * 3
    assert [attend.samples_only for attend in of_kind(program, Attend)] == [False, False, True]
    assert [matmul.target.kind for matmul in of_kind(program, Matmul)] == ["tokens"] * 9 + ["samples"] * 4
    assert all(m.residual.buffer == m.target for m in of_kind(program, Matmul) if m.residual)


def test_more_layers_need_no_more_buffers():
    def buffers(layers):
        program = lower(random_model(layers=layers, **LLAMA), False).program
        return {part.buffer for instruction in program.instructions for part in reads(instruction)}

    assert len(buffers(9)) == len(buffers(2))


def authors_graph():
    """Separate projections, gains of 1 + w, a parallel block, and a tied head whose padding is cut off."""
    builder, weights = GraphBuilder(40), {}

    def parameter(*shape):
        name = f"p{len(weights)}"
        weights[name] = torch.randn(shape, generator=torch.Generator().manual_seed(len(weights))) / 4
        return builder.declare(name, shape)

    def constant(width):
        return builder.add(ops.Constant((), parameter(width)))

    def linear(x, outputs):
        product = builder.add(ops.Linear((x,), parameter(outputs, builder.widths[x])))
        return builder.apply("add", product, constant(outputs))

    def norm(x):
        gain = builder.apply("add", constant(16), builder.scalar(1))
        return builder.apply("mul", builder.add(ops.Norm((x,), 16, False, 1e-5)), gain)

    embedding, angles = parameter(64, 16), parameter(40, 4)
    x = builder.add(ops.Lookup((builder.add(ops.Tokens(())),), embedding))
    normed = norm(x)
    values, keys, queries = (builder.join([linear(normed, 8) for _ in range(2)]) for _ in range(3))
    queries, keys = (
        builder.add(ops.Rotary((part,), 8, angles, interleaved=True)) for part in (queries, keys)
    )
    attended = builder.add(ops.Attention((queries, keys, values), 2, 2, 0.3))
    unit = builder.apply("mul", linear(normed, 24), builder.apply("silu", linear(normed, 24)))
    x = builder.apply("add", builder.apply("add", linear(attended, 16), linear(unit, 16)), x)
    hidden = norm(x)
    logits = builder.slice(builder.add(ops.Linear((hidden,), embedding)), 0, 50)
    return Model("author's", builder.finish(logits, hidden), weights, None, GenerationDefaults())


def test_another_spelling_lowers_to_as_little():
    program = assert_lowers_rightly(authors_graph()).program
    (attend,), (lookup, sampled_rows) = of_kind(program, Attend), of_kind(program, RowProgram)[:2]
    assert attend.projected and not attend.keys.rotary.interleaved
    assert len(of_kind(program, Matmul)) == 5 and len(lookup.steps) == 2
    steps = [step for rows in of_kind(program, RowProgram)[1:] for step in rows.steps]
    assert sampled_rows.rows == "samples" and all(isinstance(step.operation, ops.Select) for step in steps)
    assert program.instructions[-1].matrices == (lookup.steps[1].operation.table.name,)


def test_routers_stay_exact_and_experts_do_not():
    lowered = lower(graphs.random_model(0, ["experts"], layers=1), False)
    exact = [matmul for matmul in of_kind(lowered.program, Matmul) if matmul.exact]
    experts = [matmul for matmul in of_kind(lowered.program, Matmul) if matmul.choices]
    assert exact and not lowered.roundable & {name for matmul in exact for name in matmul.matrices}
    assert experts and lowered.roundable >= {name for matmul in experts for name in matmul.matrices}


def test_ids_with_no_text_are_ruled_out_after_a_soft_cap():
    model = graphs.random_model(
        0, ["capped_logits"], vocab_size=270, tokenizer=Tokenizer.from_characters("abc")
    )
    lowered = lower(model, False)
    tensors = Converted(lowered.tensors, torch.float32)
    logits = Interpreter(Machine(lowered.program).graph, tensors, torch.tensor([1])).logits()[0]
    assert logits.isfinite().tolist() == [True] * 260 + [False] * 10
