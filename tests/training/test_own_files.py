"""No command replaces a file that is not its own, and a run that goes wrong leaves the earlier model."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest

from gptserve.cli import export, importer
from gptserve.hosting.model_files import models_in
from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import load_checkpoint, save_checkpoint
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.storage.outputs import lock_output
from gptserve_model.training.loop import train
from gptserve_model.training.saving import run_files
from gptserve_model.training.saving.best_model import write_checkpoint
from gptserve_model.training.saving.state import State
from gptserve_model.training.settings import TrainSettings
from tests.support.models import DATA
from tests.training.fruit import SMALL, TEXT, run

pytestmark = pytest.mark.usefixtures("brief_reports")
posix = pytest.mark.skipif(os.name != "posix", reason="needs links and flock")
RECORDS = (json.dumps({"text": TEXT}) + "\n").encode()
BRIEF = TrainSettings(**SMALL, steps=4)
RUN_FILES = {"fruit.txt", "fruit.safetensors", "fruit.resume", "fruit.log.jsonl", "fruit.loss.png"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def holding(content, folder):
    """The names of the files that have exactly this content."""
    return sorted(name for name, found in contents(folder).items() if found == content)


def import_command(checkpoint, out, overwrite=True, **options):
    importer.run.__wrapped__(str(checkpoint), out, overwrite, importing=ImportSettings(**options))


@pytest.fixture(scope="module")
def good_files():
    """The first test that needs a good run leaves its files here for the others."""
    return {}


@pytest.fixture
def good(good_files, text_file):
    """The checkpoint of a run that ended well."""
    if not good_files:
        good_files.update(contents(run(text_file, steps=40)[0].parent))
    for name, content in good_files.items():
        text_file.with_name(name).write_bytes(content)
    return text_file.with_suffix(".safetensors")


@pytest.mark.parametrize("name", ["chat.log.jsonl", "chat.resume", "chat.loss.png", "chat.safetensors"])
@pytest.mark.parametrize("link", [None, pytest.param(os.symlink, marks=posix), os.link])
def test_training_never_replaces_its_text(name, link, tmp_path):
    text = tmp_path / name
    text.write_bytes(RECORDS)
    if link:
        link(text, text := tmp_path / "alias.jsonl")
    before = contents(tmp_path)
    for resume in (False, True):
        with pytest.raises(GptserveError, match=f"{name} is an input"):
            train([text], tmp_path / "chat.safetensors", BRIEF, resume, overwrite=True)
    assert contents(tmp_path) == before


def test_training_never_replaces_a_file_of_its_text_folder(text_file, tmp_path):
    (tmp_path / "chat.log.jsonl").write_bytes(RECORDS)
    with pytest.raises(GptserveError, match=r"chat\.log\.jsonl is an input"):
        train([tmp_path], tmp_path / "chat.safetensors", BRIEF, overwrite=True)


def test_fine_tuning_never_replaces_the_weights_of_a_folder(good, text_file):
    export.run(str(good), folder := text_file.with_name("folder"))
    (adapter := text_file.with_name("adapter")).mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    for init in (folder, adapter):
        with pytest.raises(GptserveError, match=r"model\.safetensors is an input"):
            train([text_file], folder / "model.safetensors", TrainSettings(init=str(init)), overwrite=True)


@pytest.mark.parametrize("option", ["checkpoint", "source", "chars", "text", "reference", "tokenizer"])
def test_importing_never_replaces_an_input(option, tmp_path):
    out, alias = tmp_path / "mine.safetensors", tmp_path / "alias.py"
    out.write_bytes(b"the only copy")
    os.link(out, alias)
    given = {"checkpoint": DATA / "learned" / "checkpoint.pt"}
    given[option] = f"{alias}:GPT" if option == "source" else alias
    with pytest.raises(GptserveError, match=r"mine\.safetensors is an input \(as .*alias\.py"):
        import_command(out=out, **given)
    assert out.read_bytes() == b"the only copy"


def test_importing_replaces_another_file_only_when_told_to(tmp_path):
    (out := tmp_path / "mine.safetensors").write_bytes(b"older")
    with pytest.raises(GptserveError, match="--overwrite"):
        import_command("shakespeare", out, overwrite=False)
    import_command("shakespeare", out)
    assert load_checkpoint(out).architecture.context == 256
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("name", ["fruit.log.jsonl", "fruit.loss.png", "fruit.resume"])
def test_a_stranger_with_the_name_of_a_side_file_is_never_lost(name, text_file, tmp_path):
    (tmp_path / name).write_bytes(RECORDS)
    with pytest.raises(GptserveError, match=f"{name} exists"):
        run(text_file, steps=4)
    run(text_file, steps=20, overwrite=True)
    assert holding(RECORDS, tmp_path) == [f"{name}.previous"]


def test_the_log_and_picture_of_a_deleted_run_are_not_in_the_way(good, text_file):
    good.unlink()
    good.with_suffix(".resume").unlink()
    run(text_file, steps=4)
    assert contents(good.parent).keys() == RUN_FILES


@pytest.mark.parametrize("as_pattern", [False, True])
def test_a_run_inside_its_text_folder_resumes_on_the_same_text(as_pattern, good, tmp_path):
    settings = TrainSettings(**SMALL, steps=8)
    run(tmp_path / "fruit.txt", steps=8, stop_after=2, overwrite=True)
    texts = sorted(tmp_path.iterdir()) if as_pattern else [tmp_path]
    assert train(texts, good, settings, resume=True).step == 8


@pytest.mark.parametrize("released_state", [False, True])
def test_resuming_does_not_replace_another_model(released_state, text_file, tmp_path):
    out = tmp_path / "fruit.safetensors"
    if released_state:
        shutil.copy(DATA / "format-1.resume", out.with_suffix(".resume"))
    else:
        run(text_file, steps=60, stop_after=30)
    twin = State.load(out.with_suffix(".resume")).best_model()
    twin.weights["embedding.weight"][0, 0] += 1
    save_checkpoint(twin, out)
    before = contents(tmp_path)
    with pytest.raises(GptserveError, match="not the model that the run"):
        run(text_file, resume=True, shape={"device": "cpu"})
    assert contents(tmp_path) == before
    run(text_file, resume=True, overwrite=True, shape={"device": "cpu"}, stop_after=40)
    assert holding(before[out.name], tmp_path) == ["fruit.safetensors.previous"]


def test_a_released_state_resumes_beside_its_own_model(text_file):
    shutil.copy(DATA / "format-1.resume", state := text_file.with_suffix(".resume"))
    save_checkpoint(State.load(state).best_model(), text_file.with_suffix(".safetensors"))
    assert run(text_file, resume=True, shape={"device": "cpu"})[1].step == 60


@pytest.mark.parametrize("saves", [0, 2])
def test_a_run_that_dies_between_its_two_saves_resumes(saves, good, text_file, monkeypatch):
    allowed = iter(range(saves))

    def save_or_die(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return write_checkpoint(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_files, "write_checkpoint", save_or_die)
        run(text_file, steps=30, seed=1, overwrite=True)
    assert run(text_file, resume=True, shape={})[1].step == 30
    assert contents(good.parent).keys() == RUN_FILES


def test_the_old_model_is_kept_until_a_run_ends_well(good, text_file, tmp_path, caplog):
    old = contents(tmp_path)
    run(text_file, steps=40, seed=1, overwrite=True, stop_after=2)
    for name in RUN_FILES - {"fruit.txt"}:
        assert holding(old[name], tmp_path) == [f"{name}.previous"]
    second = good.read_bytes()
    caplog.clear()
    run(text_file, steps=40, seed=2, overwrite=True, stop_after=2)
    run(text_file, resume=True, shape={}, stop_after=10)
    assert holding(old[good.name], tmp_path) == ["fruit.safetensors.previous"]
    assert holding(second, tmp_path) == ["fruit.safetensors.previous-2"]
    assert f"{good}.previous " in caplog.text
    assert [model.path for model in models_in(tmp_path, {}).values()] == [good]
    run(text_file, resume=True, shape={})
    assert contents(tmp_path).keys() == RUN_FILES


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(("rate", "finite"), [(1e30, False), (5.0, True)])
def test_fine_tuning_in_place_that_diverges_keeps_the_model(
    rate, finite, links, good, text_file, caplog, monkeypatch
):
    def no_links(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", no_links)
    old, options = good.read_bytes(), {"init": str(good), "steps": 10, "learning_rate": rate}
    if finite:
        assert run(text_file, shape={}, overwrite=True, **options)[1].validation_loss > 3
    else:
        with pytest.raises(GptserveError, match="finite"):
            run(text_file, shape={}, overwrite=True, **options)
    assert "fruit.safetensors.previous" in holding(old, good.parent)
    assert f"{good}.previous " in caplog.messages[-1]


def test_improving_on_a_diverged_model_does_not_cost_the_good_one(good, text_file):
    old, options = good.read_bytes(), {"shape": {}, "init": str(good), "overwrite": True, "steps": 10}
    diverged = run(text_file, learning_rate=5.0, **options)[1]
    assert run(text_file, learning_rate=1e-3, **options)[1].validation_loss < diverged.validation_loss
    assert holding(old, good.parent) == ["fruit.safetensors.previous"]


def test_a_good_ending_removes_only_the_copies_that_are_still_the_runs(good, text_file, tmp_path):
    (tmp_path / "fruit.safetensors.previous").write_bytes(b"the user's own")
    run(text_file, steps=20, overwrite=True, stop_after=2)
    (tmp_path / "fruit.log.jsonl.previous-2").write_bytes(b"edited since")
    run(text_file, resume=True, shape={})
    left = {name: content for name, content in contents(tmp_path).items() if name not in RUN_FILES}
    assert left == {
        "fruit.safetensors.previous": b"the user's own",
        "fruit.log.jsonl.previous-2": b"edited since",
    }


def test_a_kept_copy_that_a_run_starts_from_stays(text_file):
    good = run(text_file, steps=8)[0]
    old = good.read_bytes()
    run(text_file, steps=40, overwrite=True, stop_after=2)
    run(text_file, shape={}, init=f"{good}.previous", steps=20, learning_rate=3e-3, overwrite=True)
    assert contents(good.parent).keys() == RUN_FILES | {"fruit.safetensors.previous"}
    assert holding(old, good.parent) == ["fruit.safetensors.previous"]


def test_a_model_that_was_moved_back_is_not_replaced_by_resuming(good, text_file):
    old = good.read_bytes()
    run(text_file, steps=40, seed=1, overwrite=True, stop_after=2)
    good.with_name("fruit.safetensors.previous").replace(good)
    with pytest.raises(GptserveError, match="not the model that the run"):
        run(text_file, resume=True, shape={})
    assert good.read_bytes() == old


@posix
@pytest.mark.parametrize("refusal", [None, errno.ENOLCK, errno.ENOSYS])
def test_one_command_at_a_time_writes_an_output(refusal, text_file, tmp_path, monkeypatch):
    """With a `refusal`, the folder is on a mount that has no locks."""
    import fcntl

    flock, out = fcntl.flock, tmp_path / "fruit.safetensors"

    def flock_elsewhere(descriptor, operation):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in tmp_path.iterdir()):
            raise OSError(refusal, os.strerror(refusal))
        flock(descriptor, operation)

    def start_rivals():
        for rival in (
            lambda: run(text_file, steps=4, overwrite=True),
            lambda: import_command("shakespeare", tmp_path / ".." / tmp_path.name / out.name),
            lambda: export.run("shakespeare", out),
        ):
            with pytest.raises(GptserveError, match="another command is writing"):
                rival()

    if refusal:
        monkeypatch.setattr(fcntl, "flock", flock_elsewhere)
    assert train([text_file], out, BRIEF, on_start=start_rivals).step == 4
    assert load_checkpoint(out).architecture.width == 32


@posix
def test_a_killed_command_leaves_no_lock_and_no_litter(text_file, tmp_path):
    out = tmp_path / "fruit.safetensors"
    code = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
    command = [sys.executable, "-uc", code, tmp_path / ".fruit.safetensors.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(GptserveError, match="another command"), lock_output(out):
            pass
        holder.kill()
    (tmp_path / ".fruit.resume.12ab34cd.partial").write_bytes(b"half a state")
    run(text_file, steps=4)
    assert contents(tmp_path).keys() == RUN_FILES


def test_commands_without_the_importers_options_point_to_it(text_file):
    theirs = str(DATA / "learned" / "checkpoint.pt")
    for command in (
        lambda: run(text_file, shape={}, init=theirs),
        lambda: export.run(theirs, text_file.with_name("folder")),
    ):
        with pytest.raises(GptserveError, match="gptserve import") as refusal:
            command()
        assert [word for word in str(refusal.value).split() if word.startswith("--")] == ["--out"]
