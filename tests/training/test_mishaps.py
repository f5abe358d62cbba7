"""Training goes on through what other systems and full disks do, or says why it cannot."""

import errno
import json
import os
import stat
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from torch.nn.utils import clip_grad

from gptserve_model.errors import GptserveError
from gptserve_model.loading import load_model
from gptserve_model.storage import files
from tests.training.fruit import run

pytestmark = pytest.mark.usefixtures("brief_reports")


@pytest.fixture
def held_open(monkeypatch):
    """As on Windows: maps a file's name to which of the attempts to replace it are refused."""
    refused, attempts, replace = {}, {}, Path.replace

    def replace_unless_open(source, target):
        attempts[target.name] = attempts.get(target.name, 0) + 1
        if attempts[target.name] in refused.get(target.name, ()):
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(files, "REPLACE_PAUSES_SECONDS", (0, 0))
    return refused


def assert_same_model(a, b):
    torch.testing.assert_close(load_model(a).weights, load_model(b).weights, rtol=0, atol=0)


def logged_steps(out):
    return [json.loads(line)["step"] for line in out.with_suffix(".log.jsonl").read_text().splitlines()]


def test_a_file_that_is_open_for_a_moment_is_replaced(held_open, tmp_path):
    held_open["a"] = range(1, 3)
    files.write_atomically(tmp_path / "a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


@pytest.mark.parametrize("suffix", [".safetensors", ".resume", ".log.jsonl", ".loss.png"])
def test_a_file_that_is_open_for_a_while_does_not_end_training(suffix, held_open, text_file):
    held_open[f"fruit{suffix}"] = range(1, 11)
    out, _, _ = run(text_file, steps=20)
    assert logged_steps(out) == list(range(1, 21))
    assert_same_model(out, run(text_file, "undisturbed", steps=20)[0])


def test_a_checkpoint_that_stays_open_is_written_by_resuming(held_open, text_file):
    held_open["fruit.safetensors"] = range(3, 1000)
    with pytest.raises(GptserveError, match=r"fruit\.safetensors: another program has it open.*--resume"):
        run(text_file, steps=20)
    held_open.clear()
    out, _, reports = run(text_file, resume=True, shape={})
    assert reports == []
    assert_same_model(out, run(text_file, "undisturbed", steps=20)[0])


@pytest.mark.parametrize(("kind", "refusal"), [(stat.S_ISDIR, errno.EBADF), (stat.S_ISREG, errno.EINVAL)])
def test_a_mount_that_cannot_sync_is_written_all_the_same(kind, refusal, tmp_path, monkeypatch):
    def fsync(descriptor):
        if kind(os.fstat(descriptor).st_mode):
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr(os, "fsync", fsync)
    files.write_atomically(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"new"


def test_a_full_disk_is_named_and_loses_nothing(text_file, tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out, _, _ = run(text_file, steps=20, stop_after=10)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(GptserveError, match=r"cannot write .*fruit\.resume: No space left"):
        run(text_file, resume=True, shape={})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert out in before


def test_a_device_without_foreach_kernels_takes_the_same_steps(text_file, monkeypatch):
    """Torch counts Apple's GPUs as such a device."""
    usual, _, _ = run(text_file, "usual", steps=5, precision="float32")
    monkeypatch.setattr(clip_grad, "_device_has_foreach_support", lambda *_: False)
    monkeypatch.setattr(clip_grad, "_has_foreach_support", lambda *_: False)
    out, _, _ = run(text_file, steps=5, precision="float32")
    torch.testing.assert_close(load_model(out).weights, load_model(usual).weights)


def test_damaged_lines_in_the_log_do_not_stop_resuming(text_file):
    out, _, _ = run(text_file, steps=12, stop_after=10)
    lines = (log := out.with_suffix(".log.jsonl")).read_bytes().splitlines()
    lines[0], lines[2], lines[3], lines[5] = b"\0\xff" * 9, lines[2][:20], b"[4]", b'{"step": "six"}'
    log.write_bytes(b"\r\n".join(lines))
    run(text_file, resume=True, shape={})
    assert logged_steps(out) == [2, 5, 7, 8, 9, 10, 11, 12]
    log.write_bytes(b"\0" * 100)
    run(text_file, resume=True, shape={}, steps=14)
    assert logged_steps(out) == [13, 14]


@pytest.mark.parametrize(
    "name",
    ["layers", "heads", "width", "context", "vocab_size", "batch", "accumulate", "steps", "learning_rate"],
)
def test_an_absurd_size_is_refused_by_name(name, text_file):
    with pytest.raises(ValidationError, match=name):
        run(text_file, **{name: 10**40})


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="the size of the memory is not known")
@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"layers": 500, "width": 32768, "heads": 256}, "parameters takes at least .* GiB.*lower --layers"),
        ({"batch": 10**7}, "tokens in each step.*lower --batch"),
        ({"batch": 10**6, "context": 64, "layers": 500, "accumulate": 1}, "at once.*raise --accumulate"),
        ({"context": 10**7, "arch": "gpt2", "width": 4096}, "too few for a context"),
    ],
)
def test_sizes_that_cannot_fit_are_refused_before_anything_is_written(sizes, words, text_file, tmp_path):
    with pytest.raises(GptserveError, match=words):
        run(text_file, **sizes)
    assert list(tmp_path.iterdir()) == [text_file]
