"""Nothing is lost to a signal, a kill or a loss that blows up."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest
import torch

from gptserve_model.errors import GptserveError
from gptserve_model.loading import load_model
from gptserve_model.training import stepping, validation
from gptserve_model.training.saving.state import State
from tests.support.models import DATA
from tests.support.running import GPTSERVE, wait_until
from tests.training.fruit import SMALL, TEXT, as_flags, run, train_in_two_processes

posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")
OPTIONS = {"steps": 120, "dropout": 0.2, "arch": "sinusoidal"}  # An epoch is 47 steps.


@pytest.fixture
def threads():
    """A resumed run must give the same bits even where sums are shared among threads."""
    return 2


def assert_same_run(a, b):
    states = [State.load(out.with_suffix(".resume")) for out in (a, b)]
    for part in (lambda s: s.model.weights, lambda s: s.moments):
        torch.testing.assert_close(*map(part, states), rtol=0, atol=0)
    torch.testing.assert_close(load_model(a).weights, load_model(b).weights, rtol=0, atol=0)


def logged_steps(out):
    log = out.with_suffix(".log.jsonl")
    return log.read_bytes().count(b"\n") if log.exists() else 0


def logged_evaluations(out):
    reports = map(json.loads, out.with_suffix(".log.jsonl").read_text().splitlines())
    return [(one["step"], one["loss"], one["validation_loss"]) for one in reports if "validation_loss" in one]


@contextmanager
def killed_in_evaluation(monkeypatch, step):
    def loss_or_die(validator, *arguments):
        if validator._state.status.step == step:
            raise KeyboardInterrupt
        return loss(validator, *arguments)

    loss = validation.Validator.loss
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(validation.Validator, "loss", loss_or_die)
        yield


@pytest.mark.usefixtures("brief_reports")
@pytest.mark.parametrize("step", [5, 6, 20])  # An evaluation is due at the last two.
def test_a_kill_during_the_evaluation_at_a_stop_loses_nothing(step, text_file, monkeypatch):
    with killed_in_evaluation(monkeypatch, step):
        run(text_file, stop_after=step, steps=20)
    assert State.load(text_file.with_suffix(".resume")).status.step == step
    out, result, _ = run(text_file, resume=True, steps=20)
    unbroken, expected, _ = run(text_file, "unbroken", steps=20)
    assert_same_run(out, unbroken)
    assert logged_evaluations(out) == logged_evaluations(unbroken)
    assert result.validation_loss == expected.validation_loss


@pytest.mark.usefixtures("brief_reports")
def test_a_stop_skips_the_loss_on_all_held_out_text(text_file, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(validation, "LONG_EVALUATION_WORK", 0)
    out, result, _ = run(text_file, stop_after=3, steps=3)
    assert (result.step, result.validation_loss, out.exists()) == (3, None, True)
    assert "Ctrl-C skips that" in caplog.text
    assert run(text_file, resume=True, shape={})[1].validation_loss > 0


@pytest.mark.usefixtures("brief_reports")
def test_stopping_and_resuming_gives_the_unbroken_weights(text_file):
    unbroken, _, _ = run(text_file, "unbroken", **OPTIONS)
    out, result, _ = run(text_file, stop_after=5, **OPTIONS)
    assert (result.step, result.validation_loss, out.exists()) == (5, None, True)
    run(text_file, resume=True, stop_after=55, **OPTIONS)
    run(text_file, resume=True, shape={})
    assert_same_run(out, unbroken)
    assert run(text_file, resume=True, shape={})[2] == []  # A finished run has nothing left to do.
    assert run(text_file, resume=True, shape={}, steps=130)[1].step == 130


@posix
@pytest.mark.slow
@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT] if os.name == "posix" else []
)
def test_resuming_after_a_signal(number, text_file):
    options = OPTIONS | {"steps": 400}
    out = text_file.with_name("fruit.safetensors")
    command = [*GPTSERVE, "train", text_file, "--out", out, *as_flags(SMALL | options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: logged_steps(out) > 50, seconds=60)
        process.send_signal(number)
        log = process.communicate(timeout=60)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert ("add --resume" in log) == (number != signal.SIGKILL)
    assert run(text_file, resume=True, shape={})[1].step == logged_steps(out) == 400
    assert_same_run(out, run(text_file, "unbroken", **options)[0])


@pytest.mark.usefixtures("brief_reports")
def test_resuming_refuses_other_options_or_other_text(text_file):
    run(text_file, stop_after=3, steps=20)
    with pytest.raises(GptserveError, match="--width was 32"):
        run(text_file, resume=True, width=64)
    text_file.write_text(TEXT[::-1])
    with pytest.raises(GptserveError, match="not the text"):
        run(text_file, resume=True)


@pytest.mark.usefixtures("brief_reports")
def test_training_state_format_1_still_resumes(text_file):
    shutil.copy(DATA / "format-1.resume", text_file.with_suffix(".resume"))
    _, result, reports = run(text_file, resume=True, shape={"device": "cpu"})
    assert (reports[0].step, result.step) == (31, 60)
    assert reports[0].loss == pytest.approx(2.8205, abs=1e-3)


@pytest.mark.usefixtures("brief_reports")
@pytest.mark.parametrize(
    ("version", "options", "loss"),
    [(2, {}, 5.5958), (3, {"init": str(DATA / "format-1.safetensors")}, 5.7268)],
)
def test_later_formats_of_training_state_still_resume(version, options, loss, text_file):
    shutil.copy(DATA / f"format-{version}.resume", text_file.with_suffix(".resume"))
    _, result, reports = run(text_file, resume=True, shape={"device": "cpu"} | options)
    assert (reports[0].step, result.step) == (11, 20)
    assert reports[0].loss == pytest.approx(loss, abs=1e-3)


@pytest.mark.usefixtures("brief_reports")
def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_good_files(text_file, monkeypatch):
    calls, loss = iter(range(1, 99)), stepping.LossModule.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            stepping.LossModule,
            "forward",
            lambda *args: loss(*args) * (torch.nan if next(calls) == 27 else 1),
        )
        with pytest.raises(GptserveError, match=r"at step 27; .*fruit\.safetensors holds the best"):
            run(text_file, steps=50)
    assert load_model(text_file.with_suffix(".safetensors")).architecture.width == 32
    assert State.load(text_file.with_suffix(".resume")).status.step == 25


@posix
@pytest.mark.slow
def test_two_processes_take_the_same_steps_as_one(text_file):
    options = {"steps": 10, "precision": "float32", "dropout": 0.0, "batch": 15, "accumulate": 2}
    out = train_in_two_processes(text_file, SMALL | options)
    one, _, _ = run(text_file, "one", **options)
    torch.testing.assert_close(load_model(out).weights, load_model(one).weights, rtol=0, atol=1e-3)
