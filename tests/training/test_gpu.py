"""Training as it is on a GPU. Without one, the CPU takes the same path through torch.compile."""

import json
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gptserve_model.errors import GptserveError
from gptserve_model.graph import functions
from gptserve_model.graph.operations import DropoutRates
from gptserve_model.loading import load_model
from gptserve_model.training import compiling, recipe, stepping
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.loop import train
from gptserve_model.training.new_model import new_model
from gptserve_model.training.passes.loss import Loss
from gptserve_model.training.saving.state import State
from gptserve_model.training.settings import TrainSettings
from tests.support.running import GPU, server_process, serving
from tests.training.conversations.talks import sums, write
from tests.training.fruit import TEXT, run
from tests.training.lora.test_runs import BRIEF, save_base

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("brief_reports")]


class Compiler:
    """A backend of torch.compile that keeps its graphs, and takes an hour over each by its own clock."""

    def __init__(self):
        self.graphs, self.seconds = [], 0.0

    def __call__(self, graph, _inputs):
        self.graphs.append(graph)
        self.seconds += 3600
        return graph.forward

    def clock(self):
        self.seconds += 1 / 64
        return self.seconds


@pytest.fixture
def compile_with(monkeypatch):
    def install(backend):
        torch.compiler.reset()
        monkeypatch.setattr(compiling, "compile_backend", lambda _: backend)
        return backend

    yield install
    torch.compiler.reset()


@pytest.fixture
def short_text(text_file):
    """A step reads half of it, so dropout has grown to its full rate by step 32."""
    text_file.write_text(TEXT[:570])
    return text_file


def run_out_of_memory(monkeypatch, when, count=len):
    """`when` is asked before each training pass, with its number of sequences."""

    def forward(module, batch, *options):
        if when(count(batch)):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return usual(module, batch, *options)

    usual = stepping.LossModule.forward
    monkeypatch.setattr(stepping.LossModule, "forward", forward)


def assert_same_model(a, b):
    torch.testing.assert_close(load_model(a).weights, load_model(b).weights, rtol=0, atol=0)


@pytest.mark.parametrize(("sites", "count"), [(("embedding", "residual"), 1), (("attention",), 2)])
def test_growing_dropout_compiles_nothing_new_and_compiling_is_not_charged(
    sites, count, compile_with, short_text, monkeypatch
):
    monkeypatch.setattr(recipe, "_dropout_sites", lambda *_: sites)
    compiler, at_start, reports = compile_with(Compiler()), [], []
    settings = TrainSettings(layers=1, width=32, heads=2, context=16, batch=16, device="cpu", minutes=0.015)
    result = train(
        [short_text], short_text.with_name("m.safetensors"), settings, False, reports.append,
        threading.Event(), lambda: at_start.append(len(compiler.graphs)), clock=compiler.clock,
    )  # fmt: skip
    assert at_start == [count] == [len(compiler.graphs)]
    assert result.step > 33 and result.seconds < 1 and reports[0].progress < 0.05


def test_compiled_code_drops_at_the_rate_that_it_is_given():
    first, last, device = DropoutRates(), DropoutRates(0.2, 0.2, 0.2), torch.device("cpu")
    rates = compiling.compiled_dropout(DropoutRates(0.15, 0.15, 0.15), first, last, device)
    assert rates.attention == 0.1
    assert compiling.compiled_dropout(last, last, last, device) == (0.2, 0.2, 0.2)
    torch.manual_seed(0)
    dropped = functions.dropout(torch.ones(100_000), rates.residual)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.85])
    assert (dropped == 0).float().mean() == pytest.approx(0.15, abs=0.005)


def test_a_compiled_run_resumes_to_the_bit(compile_with, short_text):
    compile_with(Compiler())
    unbroken = run(short_text, "unbroken", steps=20)[0]
    out = run(short_text, steps=20, stop_after=11)[0]
    run(short_text, resume=True, shape={})
    states = (State.load(path.with_suffix(".resume")).model.weights for path in (out, unbroken))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_lora_is_compiled_as_one_graph_and_takes_the_same_steps(compile_with, text_file, tmp_path):
    options = {"shape": BRIEF | {"init": str(save_base(tmp_path / "base.safetensors"))}, "steps": 3}
    plain = run(text_file, "plain", precision="bfloat16", **options)[2]
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_with(backend)
    compiled = run(text_file, precision="bfloat16", **options)[2]
    assert len(graphs) == 1
    assert [one.loss for one in compiled] == pytest.approx([one.loss for one in plain], abs=0.01)


def test_conversations_are_split_further_when_memory_runs_out(compile_with, tmp_path, monkeypatch):
    compiler, path = compile_with(Compiler()), write(tmp_path / "talks.jsonl", sums(20))
    options = {"shape": {"layers": 1, "width": 32, "heads": 2, "batch": 4, "device": "cpu"}, "steps": 3}
    split = run(path, "split", accumulate=4, **options)[0]
    (end,) = load_model(split).defaults.eos_ids
    run_out_of_memory(monkeypatch, lambda size: size > 1, lambda packed: int((packed.targets == end).sum()))
    assert_same_model(run(path, **options)[0], split)
    assert not compiler.graphs


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_run_whose_compiler_fails_is_the_uncompiled_run(stage, compile_with, short_text, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    def fail_in_backward(graph, _inputs):
        def forward(*inputs):
            (loss,) = graph(*inputs)
            loss.register_hook(fail)
            return (loss,)

        return forward

    plain = run(short_text, "plain", steps=12)[0]
    compile_with(fail if stage == "forward" else fail_in_backward)
    assert_same_model(run(short_text, steps=12)[0], plain)
    (line,) = [message for message in caplog.messages if "torch.compile failed" in message]
    assert "Failed to find C compiler" in line and "\\n" not in line


def test_running_out_of_memory_raises_the_accumulation(text_file, monkeypatch, caplog):
    split = run(text_file, "split", steps=5, accumulate=4, dropout=0.1)[0]
    sizes = []

    def too_large(size):  # The second size fails only once it has left gradients behind.
        sizes.append(size)
        return size == 16 or sizes[-2:] == [8, 8]

    run_out_of_memory(monkeypatch, too_large)
    out = run(text_file, steps=5, dropout=0.1)[0]
    assert_same_model(out, split)
    assert "goes on with --accumulate 4" in caplog.text
    assert State.load(out.with_suffix(".resume")).status.recipe.accumulate == 4


def test_compiling_for_a_smaller_micro_batch_is_not_charged_either(compile_with, text_file):
    compiler, passes = Compiler(), iter(range(99))

    def backend(graph, inputs):
        def forward(*inputs):
            if next(passes) == 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return graph(*inputs)

        compiler(graph, inputs)
        return forward

    compile_with(backend)
    result = run(text_file, steps=5, clock=compiler.clock)[1]
    assert (len(compiler.graphs), result.step) == (2, 5) and result.seconds < 1


@pytest.mark.parametrize(("options", "fits"), [({"accumulate": 2}, 4), ({}, 0)])
def test_running_out_of_memory_for_good_names_the_options(options, fits, text_file, monkeypatch):
    run_out_of_memory(monkeypatch, lambda size: size > fits)
    with pytest.raises(GptserveError, match=r"out of memory. Raise --accumulate.*--context"):
        run(text_file, steps=5, **options)


def test_a_step_reads_one_number_and_only_after_it_has_queued_the_update(text_file, monkeypatch):
    operations, step = [], stepping.Stepper.step

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    def watched(*arguments):
        with Watcher():
            return step(*arguments)

    monkeypatch.setattr(stepping.Stepper, "step", watched)
    run(text_file, steps=1, layers=4, accumulate=2)
    waits = [name for name in operations if name in ("_local_scalar_dense", "nonzero", "is_nonzero", "item")]
    assert waits == operations[-1:] == ["_local_scalar_dense"]
    # Muon updates its row sizes once for each of the three shapes of matrix, however many layers there are.
    assert (operations.count("_fused_adamw_"), operations.count("lerp_")) == (1, 3)


def test_the_gpus_default_model_is_one_graph_with_flash_attention(text_file, monkeypatch):
    """It is traced at its full size, on a device with shapes and no elements. Nothing is left on the host."""
    text_file.write_text(TEXT * 6)
    settings, meta = TrainSettings(precision="bfloat16"), torch.device("meta")
    corpus = Corpus(find_sources([text_file]), settings)
    monkeypatch.setattr("gptserve_model.training.new_model.check_weights_fit", lambda *_: None)
    model = new_model("default", settings, corpus, torch.device("cuda"), corpus.defaults)
    plan = recipe.make_recipe(settings, model, corpus, "cuda", 1)
    assert (plan.batch, plan.context, plan.accumulate) == (64, 256, 1)
    model.weights.update({name: weight.to(meta) for name, weight in model.weights.items()})
    first, last = (plan.dropout_after(epochs, model.graph.dropout) for epochs in (0, 20))
    windows = corpus.windows(0, plan.batch, plan.context, 0).to(meta)
    compiler = Compiler()
    torch.compiler.reset()
    module = stepping.LossModule(Loss(model.graph, model.tensors()), [], compiler)
    module(windows, compiling.compiled_dropout(first, first, last, meta))
    (graph,) = compiler.graphs
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    assert {value.device for value in values if isinstance(value, torch.Tensor)} == {meta}
    attention = [node for node in graph.graph.nodes if "scaled_dot_product_attention" in str(node.target)]
    assert len(attention) == 6
    for node in attention:  # These are flash attention's conditions.
        assert node.kwargs["is_causal"] and node.kwargs["attn_mask"] is None
        heads = [argument.meta["example_value"] for argument in node.args]
        assert {(x.shape, x.stride(-1)) for x in heads} == {((64, 6, 256, 64), 1)}


def test_a_model_trained_on_the_gpu_streams_from_it(tmp_path, compile_with):
    text, out, line = tmp_path / "text.txt", tmp_path / "mine.safetensors", "to be or not to be\n"
    text.write_text(line * 300)
    device, lines = ("cuda", 3) if GPU else ("cpu", 1)
    if not GPU:
        compile_with("aot_eager")  # Like Inductor, it traces the backward pass too.
    settings = TrainSettings(
        device=device, steps=200 if GPU else 100, layers=1, width=64, context=32, batch=16
    )
    assert train([text], out, settings).validation_loss < 0.2

    def stream(client):
        health = client.get("/health").json()
        assert (health["device"], health["backend"]) == (device, "cuda")
        body = {"prompt": line, "temperature": 0, "max_tokens": lines * len(line), "stream": True}
        with client.stream("POST", "/generate", json=body) as response:
            *events, _ = [line.removeprefix("data: ") for line in response.iter_lines() if line]
        assert "".join(json.loads(event)["text"] for event in events) == line * lines

    if GPU:
        with server_process(out) as (_, client):
            stream(client)
    else:
        pytest.importorskip("triton", reason="Triton exists only on Linux")
        with serving(load_model(out), backend="cuda") as client:
            stream(client)
