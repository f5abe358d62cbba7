"""The commands. Each runs as a process where that is what is tested, and otherwise through `call`."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import gptserve
from gptserve.version import VERSION
from gptserve_model.devices import usable_cores
from tests.support.models import DATA
from tests.support.running import GPTSERVE, server_process


def run(*arguments, **options):
    return subprocess.run([*GPTSERVE, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gptserve", "serve", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--kv-memory" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numba", "numpy", "fastapi", "pydantic_settings", "rich.console"}
    access, running = (result.stdout.index(title) for title in ("Address and access:", "Running the model:"))
    assert access < result.stdout.index("  --port") < running < result.stdout.index("  --dtype")


def test_the_version(call):
    assert call("--version").stdout == f"gptserve {VERSION}\n"


def test_serve_and_generate_agree_beside_a_users_own_modules(tmp_path):
    for name in ("model", "app", "config"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user\\'s file was imported')")
    environment = os.environ | {"GPTSERVE_DTYPE": "bfloat16", "GPTSERVE_DEVICE": "cpu"}
    with server_process(cwd=tmp_path, env=environment) as (_, client):
        assert client.get("/health").json()["dtype"] == "bfloat16"
        served = client.post("/generate", json={"prompt": "é:", "seed": 1, "top_k": 9, "stop": ["zz"]}).json()
    options = ["--prompt", "é:", "--seed", 1, "--top-k", 9, "--stop", "zz"]
    options += ["--dtype", "bfloat16", "--device", "cpu"]
    assert run("generate", *options, cwd=tmp_path).stdout == f"é:{served['text']}\n"


def test_train_then_eval_and_export(call, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "new" / "mine.safetensors"
    text.write_text("to be or not to be\n" * 100)
    command = ["train", text, "--out", out, "--steps", 60, "--layers", 1, "--width", 32, "--context", 16]
    assert call(*command).returncode == 0
    score = json.loads(call("eval", out, text, "--json").stdout)
    assert score.keys() == {"loss", "perplexity", "bits_per_byte"}
    assert score["loss"] < 1.5
    before = out.read_bytes()
    assert "--overwrite" in call(*command, "--seed", 1).stderr
    out.with_suffix(".resume").unlink()
    assert "exists" in call(*command, "--resume").stderr
    assert out.read_bytes() == before
    assert call("export", out, "--out", tmp_path / "folder").returncode == 0
    assert json.loads((tmp_path / "folder" / "config.json").read_text())["model_type"] == "llama"


def test_import_writes_a_checkpoint_that_needs_no_options(call, tmp_path):
    theirs, out = DATA / "learned", tmp_path / "mine.safetensors"
    options = ["--reference", theirs / "expected.safetensors", "--tokenizer", "none", "--out", out]
    assert "matches the reference" in call("import", theirs / "checkpoint.pt", *options).stderr
    greedy = load_file(theirs / "expected.safetensors")["greedy"][0].tolist()
    with gptserve.load(out) as model:
        assert model.generate(greedy[:8], temperature=0, max_new_tokens=92).token_ids == greedy[8:]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--max-batch", "0"], "--max-batch: input should be greater"),
        (["generate", "absent.safetensors"], "absent.safetensors: there is no such file"),
        (["generate", "--device", "cpu", "--dtype", "float16"], "use float32 or bfloat16"),
        (["eval", "shakespeare", "absent.txt"], "absent.txt"),
        pytest.param(
            ["generate", "--device", "cuda"],
            "use --device cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_is_one_line(call, arguments, words):
    result = run(*arguments) if arguments[0] == "serve" else call(*arguments)  # A server needs its process.
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert words in line


def test_a_port_in_use_is_reported_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "absent.safetensors", "--port", taken.getsockname()[1])
    assert "change --host or --port" in result.stderr


@pytest.mark.skipif(os.name != "posix", reason="sends SIGTERM")
@pytest.mark.parametrize(
    ("drain", "tokens", "ending"), [(60, 500, "[DONE]"), (0.1, 100_000, "shutting down")]
)
def test_sigterm_lets_a_stream_finish_or_tells_it_so(drain, tokens, ending):
    with server_process("--drain-seconds", str(drain)) as (process, client):
        query = {"prompt": "my secret", "max_new_tokens": tokens, "ignore_eos": True}
        with client.stream("GET", "/generate", params=query) as response:
            lines = response.iter_lines()
            next(lines)
            process.send_signal(signal.SIGTERM)
            assert ending in [line for line in lines if line][-1]
        log = process.communicate(timeout=60)[1]
    assert "secret" not in log
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "150000 100000\n"}, 1),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(files, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4}, raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(64, tmp_path) == limit
