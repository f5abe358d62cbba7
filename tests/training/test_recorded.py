"""Fine-tuning and scoring a model that only a graph describes."""

from dataclasses import replace

import pytest
import torch

from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import read_safetensors, save_checkpoint
from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.operations import DropoutRates, View
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.parameters import parameters_of
from gptserve_model.training.passes.loss import Loss
from gptserve_model.training.scoring import score_text
from gptserve_model.training.stepping import LossModule
from tests.support import models
from tests.support.graphs import FEATURES, random_model, random_tokens
from tests.training.fruit import TEXT, run
from tests.training.test_resuming import assert_same_run, train_in_two_processes

pytestmark = pytest.mark.usefixtures("brief_reports")
TOKENIZER = Tokenizer.from_characters(TEXT)
ODD = ["views", "tied_head", "rotary", "window", "token_lag", "experts"]


def base_of(text_file, features=ODD, name="base", seed=0, **changes):
    """The options that fine-tune a saved random graph, on windows shorter than its context."""
    model, path = (
        random_model(seed, features, layers=1, tokenizer=TOKENIZER),
        text_file.with_name(f"{name}.safetensors"),
    )
    save_checkpoint(replace(model, architecture=replace(model.graph, **changes)), path)
    return {"init": str(path), "context": 16, "batch": 8, "device": "cpu"}


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "adamw", "precision": "float32"}, {"optimizer": "muon", "precision": "bfloat16"}],
)
def test_a_recorded_model_learns_and_keeps_its_graph_and_its_tables(options, text_file):
    shape = base_of(text_file)
    out, result, _ = run(text_file, shape=shape, steps=40, learning_rate=0.03, **options)
    base, tuned = load_model(shape["init"]), load_model(out)
    assert result.validation_loss < 1 and score_text(tuned, TEXT[:999], "cpu").loss < 1
    assert (tuned.graph, read_safetensors(out)[1]["gptserve_format"]) == (base.graph, "2")
    fixed = {name for name, tensor in base.weights.items() if torch.equal(tensor, tuned.weights[name])}
    assert fixed == {name for name, spec in base.graph.tensors.items() if not spec.trainable} != set()


def test_every_operation_trains_in_bfloat16(text_file):
    shape = base_of(text_file, set(FEATURES) - {"no_attention"})
    reports = run(text_file, shape=shape, steps=8, learning_rate=0.01, precision="bfloat16")[2]
    assert reports[-1].loss < reports[0].loss - 0.5


def test_resuming_gives_the_unbroken_weights(text_file):
    options = base_of(text_file, dropout=DropoutRates(0.1, 0.1, 0.1)) | {"steps": 4, "optimizer": "muon"}
    out = run(text_file, shape=options, stop_after=2)[0]
    run(text_file, shape={}, resume=True)
    assert_same_run(out, run(text_file, "unbroken", shape=options)[0])


def test_dropout_is_the_authors_unless_it_is_given(text_file):
    def first_loss(name, authors, **options):
        shape = base_of(text_file, [], f"{name}-base", dropout=authors)
        return run(text_file, name, shape=shape, steps=1, **options)[2][0].loss

    authors = DropoutRates(0.3, 0.3, 0.3)
    dropped, plain = first_loss("a", authors), first_loss("b", DropoutRates())
    assert first_loss("c", authors, dropout=0.3) == dropped != plain == first_loss("d", authors, dropout=0.0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"heads": 2}, "--heads cannot be changed"), ({"context": 81}, "more than the model's own 80")],
)
def test_the_architecture_cannot_be_changed(options, cause, text_file):
    with pytest.raises(GptserveError, match=cause):
        run(text_file, shape=base_of(text_file), **options)


@pytest.mark.parametrize(("trainable", "cause"), [(False, "no parameters"), (True, "has no place for it")])
def test_what_would_have_no_effect_is_refused(trainable, cause, text_file):
    model, builder = random_model(0, [], tokenizer=TOKENIZER), GraphBuilder(16)
    shape = (model.graph.vocab_size,) * 2
    bigram = builder.add(
        ops.Lookup((builder.add(ops.Tokens(())),), builder.declare("table", shape, trainable))
    )
    model = replace(model, architecture=builder.finish(bigram, bigram), weights={"table": torch.zeros(shape)})
    save_checkpoint(model, path := text_file.with_name("bigram.safetensors"))
    with pytest.raises(GptserveError, match=cause):
        run(text_file, shape={"init": str(path), "device": "cpu"}, dropout=0.1)


def test_muon_takes_a_fused_matrix_as_its_parts_and_leaves_a_tied_one():
    parameters = parameters_of(models.random_model(kv_heads=2, layers=1, **models.LLAMA).graph)
    rows = {name: [view.rows for view in views] for name, views in parameters.layer_matrices.items()}
    assert rows == {
        "layers.0.qkv.weight": [64, 32, 32],
        "layers.0.attention_out.weight": [64],
        "layers.0.mlp_in.weight": [96, 96],
        "layers.0.mlp_out.weight": [64],
    }
    assert parameters.decayed == {*rows, "embedding.weight"}


def test_a_tensors_kind_comes_from_its_use_and_not_its_shape():
    builder = GraphBuilder(16)
    shapes = {
        "table": (5, 4),
        "conv1d": (4, 8),
        "gain": (1, 4),
        "stack": (4, 4, 4),
        "half": (8, 4),
        "nudge": (4,),
    }
    views = {name: builder.declare(name, shape) for name, shape in shapes.items()}
    x = builder.add(ops.Lookup((builder.add(ops.Tokens(())),), views["table"]))
    fused = builder.add(ops.Linear((x,), View("conv1d", (8, 4), (1, 8))))
    x = builder.apply("mul", builder.slice(fused, 0, 4), builder.slice(fused, 4, 4))
    x = builder.add(
        ops.Linear((builder.add(ops.Norm((x,), 4, False, 1e-5, views["gain"])),), View.whole("half", (4, 4)))
    )
    scores = builder.apply("add", x, builder.add(ops.Constant((), views["nudge"])))
    experts = [View("stack", (4, 4), (4, 1), 16 * number) for number in range(4)]
    x = builder.add(ops.ExpertLinear((x, builder.add(ops.Route((scores,), 4, 1))), tuple(experts)))
    parameters = parameters_of(builder.finish(builder.add(ops.Linear((x,), views["table"])), x))
    halves = [View("conv1d", (4, 4), (1, 8), start) for start in (0, 4)]
    assert parameters.layer_matrices == {"conv1d": halves, "stack": experts}
    assert parameters.decayed == {"table", "conv1d", "stack", "half"}
    assert parameters.names == ["table", "conv1d", "gain", "stack", "half"]  # No gradient passes a route.


@pytest.mark.slow
def test_two_processes_train_experts_that_only_one_of_them_uses(text_file):
    options = base_of(text_file, ["experts", "clamped_index"], seed=2) | {
        "context": 2,
        "batch": 4,
        "accumulate": 2,
    }
    options |= {"steps": 10, "precision": "float32", "learning_rate": 0.01, "dropout": 0.0}
    two, one = train_in_two_processes(text_file, options), run(text_file, "one", shape=options)[0]
    torch.testing.assert_close(load_model(two).weights, load_model(one).weights, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_torch_compile_follows_the_interpreter_without_a_break():
    """Training on a GPU compiles the loss, and would run slowly in pieces."""
    model = random_model(
        0, set(FEATURES) - {"no_attention", "experts", "biased_experts", "clamped_index"}, layers=1
    )
    module = LossModule(Loss(model.graph, model.tensors()), [])
    arguments = (random_tokens(model, 2, 9), DropoutRates())
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), module(*arguments))
