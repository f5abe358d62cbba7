"""A LoRA run's files: what they hold, and that nothing is lost whatever happens to the run."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gptserve.cli import export
from gptserve.hosting.model_files import models_in
from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import read_safetensors, save_checkpoint
from gptserve_model.loading import load_model
from gptserve_model.storage.files import WriteError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.loop import train
from gptserve_model.training.lora.targets import targets_of
from gptserve_model.training.saving import run_files
from gptserve_model.training.saving.adapter_file import adapter_of
from gptserve_model.training.saving.best_model import write_checkpoint
from gptserve_model.training.saving.state import State
from gptserve_model.training.settings import TrainSettings
from tests.support import graphs
from tests.support.models import DATA, LLAMA, logits, random_model
from tests.support.running import GPTSERVE, wait_until
from tests.training.fruit import TEXT, as_flags, run
from tests.training.test_resuming import killed_in_evaluation, logged_steps, posix, train_in_two_processes

pytestmark = pytest.mark.usefixtures("brief_reports")
TOKENIZER = Tokenizer.from_characters(TEXT)
SIZES = {"layers": 1, "width": 32, "heads": 2, "mlp_width": 48, "vocab_size": max(TOKENIZER.ids) + 1}
BRIEF = {"lora": 4, "context": 16, "batch": 8, "steps": 10, "learning_rate": 0.01, "device": "cpu"}


def save_base(path, factor=1.0):
    model = random_model(TOKENIZER, **LLAMA | SIZES)
    weights = {name: (weight * factor).bfloat16() for name, weight in model.weights.items()}
    save_checkpoint(replace(model, weights=weights), path)
    return path


@pytest.fixture
def base(tmp_path):
    return save_base(tmp_path / "base.safetensors")


@pytest.fixture
def tune(text_file, base):
    """`run`, with LoRA on the base."""
    return lambda name="fruit", **options: run(text_file, name, shape=BRIEF | {"init": str(base)}, **options)


@pytest.fixture
def slow_disk(monkeypatch):
    """The tiny merged model then counts as a large one does."""
    monkeypatch.setattr(run_files, "MERGED_BYTES_PER_SECOND", 1)


def assert_same_run(a, b):
    for suffix in (".resume", ".safetensors", ".adapter"):
        tensors = [read_safetensors(out.with_suffix(suffix), mapped=False)[0] for out in (a, b)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_it_learns_text_and_changes_only_the_layers_matrices(tune, base):
    out, result, reports = tune(steps=40)
    assert result.validation_loss < reports[0].loss - 0.5
    before, after = load_model(base).weights, load_model(out).weights
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"layers.0.{name}.weight" for name in ("qkv", "attention_out", "mlp_in", "mlp_out")}
    for name, weight in after.items():
        assert weight.dtype == (torch.float32 if name in changed else torch.bfloat16)
    assert all(torch.linalg.matrix_rank(after[name] - before[name], rtol=1e-4) == 4 for name in changed)

    tensors, metadata = read_safetensors(out.with_suffix(".resume"))
    assert metadata["gptserve_training_format"] == "3" and all(4 in x.shape for x in tensors.values())
    assert models_in(out.parent, {}).keys() == {"base", "fruit"}


def test_a_recorded_graph_with_odd_views_and_experts_trains(text_file, base):
    features = ["views", "tied_head", "experts", "reused_matrix", "head_gate", "token_lag"]
    save_checkpoint(graphs.random_model(0, features, layers=1, tokenizer=TOKENIZER), base)
    out, result, reports = run(text_file, shape=BRIEF | {"init": str(base)}, steps=30)
    assert result.validation_loss < reports[0].loss - 0.5
    assert load_model(out).graph == load_model(base).graph


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"init": None}, "--lora adapts a model that is trained already; name one with --init"),
        ({"lora": None, "lora_alpha": 8}, "--lora-alpha is for a run with --lora"),
        ({"lora": 33}, "--lora 33 is more than the rank of any matrix"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause, tune):
    with pytest.raises(GptserveError, match=cause):
        tune(**options)


def test_alpha_is_twice_the_rank_unless_it_is_given(tune):
    scales = [adapter_of(tune(str(x), steps=1, lora_alpha=x)[0]).adapter.scale for x in (None, 2)]
    assert scales == [2, 0.5]


def test_it_resumes_from_another_folder_with_the_unbroken_weights(tune, text_file, base, monkeypatch):
    monkeypatch.chdir(base.parent)
    out = tune(init=base.name, stop_after=3)[0]
    assert adapter_of(out)  # A stop leaves a model and its adapter.
    monkeypatch.chdir(base.parent.parent)
    run(text_file, shape={}, resume=True, stop_after=6)
    tune(init=base.name, resume=True)
    assert_same_run(out, tune("unbroken")[0])


def test_a_kill_during_any_evaluation_loses_no_training(tune, text_file, monkeypatch):
    with killed_in_evaluation(monkeypatch, step=10):
        tune()
    assert State.load(text_file.with_suffix(".resume")).status.step == 10
    assert_same_run(tune(resume=True)[0], tune("unbroken")[0])


def test_resuming_needs_the_same_base_wherever_it_is(tune, text_file, base):
    tune(stop_after=3)
    moved = base.rename(base.with_name("moved.safetensors"))
    with pytest.raises(GptserveError, match=r"trained on, which was .*base\.safetensors, .*no such file"):
        tune(resume=True)
    save_base(base, factor=1.01)
    with pytest.raises(GptserveError, match=r"base\.safetensors has other weights\. Give --init"):
        tune(resume=True)
    tune(resume=True, init=str(moved), stop_after=6)
    with pytest.raises(GptserveError, match="has other weights"):
        tune(resume=True, init=str(save_base(base.with_name("other.safetensors"), factor=2)))
    assert run(text_file, shape={}, resume=True)[1].step == 10


@pytest.mark.slow
def test_resuming_takes_the_hubs_earlier_commit_when_there_is_a_newer_one(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--model"

    def publish(commit, factor):
        export.run(str(save_base(tmp_path / "next.safetensors", factor)), repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    publish("a" * 40, 1.0)
    unbroken, out = tune("unbroken", init="someone/model")[0], tune(init="someone/model", stop_after=3)[0]
    publish("b" * 40, 2.0)
    tune(init="someone/model", resume=True)
    assert_same_run(out, unbroken)


@pytest.mark.parametrize("dies_in", ["write_checkpoint", "write_adapter"])
@pytest.mark.parametrize("saves", [0, 2])
def test_a_run_in_place_that_dies_between_its_files_resumes(dies_in, saves, tune, base, monkeypatch):
    unbroken, original = tune("unbroken")[0], base.read_bytes()
    allowed, write = iter(range(saves)), getattr(run_files, dies_in)

    def write_or_die(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(run_files, "TRAINING_SECONDS_PER_MERGE_SECOND", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_files, dies_in, write_or_die)
        tune("base", overwrite=True)
    tune("base", resume=True)
    assert_same_run(base, unbroken)
    # The adapter is of no use without its base, so that copy outlasts a run that ends well.
    assert [path.read_bytes() for path in base.parent.glob("*.previous*")] == [original]
    assert tune("base", resume=True, steps=12)[1].step == 12


@posix
@pytest.mark.slow
def test_a_run_in_place_resumes_after_a_kill(tune, text_file, base):
    options = BRIEF | {"steps": 300, "dropout": 0.1}
    unbroken = tune("unbroken", **options)[0]
    command = [*GPTSERVE, "train", text_file, "--init", base.name, "--out", base.name, "--overwrite"]
    with subprocess.Popen([*command, *as_flags(options)], cwd=base.parent) as process:
        wait_until(lambda: logged_steps(base) > 100, seconds=60)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < State.load(base.with_suffix(".resume")).status.step < 300
    run(text_file, "base", shape={}, resume=True)
    assert_same_run(base, unbroken)


@posix
@pytest.mark.slow
def test_two_processes_take_the_same_steps_as_one(tune, text_file, base):
    options = {"precision": "float32", "dropout": 0.0, "batch": 7}
    two = train_in_two_processes(text_file, BRIEF | {"init": base} | options)
    weights = [adapter_of(out).adapter.weights for out in (two, tune(**options)[0])]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_a_merged_model_is_written_only_as_often_as_costs_little(tune, monkeypatch):
    ticks, steps = itertools.count(), []

    def write_slowly(state, *rest):
        steps.append(state.status.step)
        for _ in range(2):
            next(ticks)
        return write_checkpoint(state, *rest)

    monkeypatch.setattr(run_files, "write_checkpoint", write_slowly)
    _, result, reports = tune(steps=100, clock=lambda: next(ticks))
    assert steps[0] < steps[1] <= steps[-1] == 100
    assert len(steps) <= 2 + result.seconds / 90 < sum(bool(report.saved) for report in reports)


@pytest.mark.usefixtures("slow_disk")
def test_a_run_that_fails_writes_the_best_model_that_it_had_put_off(text_file, base):
    out = text_file.with_suffix(".safetensors")

    def fail_late(report):
        assert not out.exists()
        if report.step == 7:
            raise RuntimeError("out of memory")

    with pytest.raises(GptserveError, match="out of memory"):
        train([text_file], out, TrainSettings(**BRIEF, init=str(base)), on_report=fail_late)
    best = State.load(out.with_suffix(".resume")).best
    torch.testing.assert_close(adapter_of(out).adapter.weights, best, rtol=0, atol=0)


def test_a_disk_with_no_room_for_the_merged_model_is_refused_at_the_start(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000))
    with pytest.raises(GptserveError, match=r"cannot write .*fruit\.safetensors: it takes"):
        tune()
    assert {path.name for path in tmp_path.iterdir()} == {"base.safetensors", "fruit.txt"}


@pytest.mark.usefixtures("slow_disk")
def test_a_disk_that_fills_at_the_end_loses_no_training(tune, monkeypatch):
    def no_room(*_):
        raise WriteError(os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(WriteError):
        patch.setattr(run_files, "write_checkpoint", no_room)
        tune()
    out, _, reports = tune(resume=True)
    assert reports == []
    assert_same_run(out, tune("unbroken")[0])


def test_a_run_that_only_harms_the_model_says_so(tune, caplog):
    good = tune("good", steps=40)[0]
    assert "no better than it began" not in caplog.text
    tune(init=str(good), learning_rate=3.0)
    assert "no better than it began" in caplog.text


def test_an_adapter_that_is_there_already_is_never_lost(tune):
    out = tune(stop_after=3)[0]
    adapter, foreign = out.with_suffix(".adapter"), tune("other", seed=1)[0].with_suffix(".adapter")
    shutil.copy(foreign, adapter)
    tune(resume=True)
    assert out.with_suffix(".adapter.previous").read_bytes() == foreign.read_bytes()

    earlier = adapter.read_bytes()
    out.unlink()
    out.with_suffix(".resume").unlink()
    with pytest.raises(GptserveError, match=r"fruit\.adapter exists"):
        tune()
    tune(overwrite=True, seed=2, stop_after=2)
    assert out.with_suffix(".adapter.previous-2").read_bytes() == earlier != adapter.read_bytes()
    tune(resume=True, seed=2, steps=40)
    assert [path.name for path in out.parent.glob("*.previous*")] == ["fruit.adapter.previous"]


def test_the_adapter_is_exported_without_the_state_and_then_without_the_checkpoint(tune, tmp_path):
    out, ids = tune()[0], torch.arange(16)[None]
    expected = logits(load_model(out), ids)
    out.with_suffix(".resume").unlink()
    export.run(str(out), tmp_path / "first", adapter=True)
    export.run(str(out), tmp_path / "merged")
    out.unlink()
    export.run(str(out.with_suffix(".adapter")), tmp_path / "second")
    for name in ("first", "merged"):
        torch.testing.assert_close(logits(load_model(tmp_path / name), ids), expected, rtol=0, atol=1e-4)
    weights = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("first", "second")]
    assert weights[0] == weights[1]


def test_an_adapter_of_format_1_is_still_read():
    saved = adapter_of(DATA / "format-1.adapter")
    _, found = saved.base.load([str(DATA / "format-1.safetensors")])
    assert (saved.adapter.rank, saved.adapter.scale, saved.outline.graph) == (2, 2, found.graph)
    assert list(saved.adapter.pairs) == targets_of(found.graph).adapted


def test_only_the_checkpoints_own_adapter_is_exported(tune, base, tmp_path):
    out, folder = tune()[0], tmp_path / "folder"
    adapter = out.with_suffix(".adapter")
    for model, cause in ((base, "not from a run with --lora"), (tmp_path / "typo", "there is no file")):
        with pytest.raises(GptserveError, match=cause):
            export.run(str(model), folder, adapter=True)
    with pytest.raises(GptserveError, match=r"only the adapter of fruit\.safetensors"):
        load_model(adapter)
    adapter.write_bytes(adapter.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(GptserveError, match=r"fruit\.adapter is damaged"):
        export.run(str(out), folder, adapter=True)
    tune("other", seed=1)[0].with_suffix(".adapter").replace(adapter)
    with pytest.raises(GptserveError, match="has another adapter"):
        export.run(str(out), folder, adapter=True)
    adapter.unlink()
    with pytest.raises(GptserveError, match=r"fruit\.adapter, which is missing.*--resume"):
        export.run(str(out), folder, adapter=True)
    tune(resume=True)
    export.run(str(out), folder, adapter=True)
