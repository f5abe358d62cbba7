"""`gptserve.load` and `gptserve.serve`, given a torch module."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch

import gptserve
from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import read_safetensors
from tests.importing.modules import classes
from tests.importing.modules.classes import CHARACTERS, CONTEXT, built, greedy
from tests.support.running import wait_until

GREEDY = {"max_new_tokens": 9, "temperature": 0}
QUICK = {"context": CONTEXT, "backend": "module", "block": False, "port": 0}


def post(server, **headers):
    body = {"prompt": [0, 1, 2], **GREEDY}
    return httpx.post(f"{server.url}/generate", json=body, headers=headers, trust_env=False)


@pytest.mark.parametrize(
    ("kind", "asked", "backend"),
    [
        (classes.Tiny, "auto", "cpu"),
        (classes.Tiny, "reference", "reference"),
        (classes.Tiny, "module", "module"),
        (classes.Recurrent, "auto", "module"),
    ],
)
def test_a_loaded_module_answers_as_it_did_when_it_was_loaded(kind, asked, backend):
    module = built(kind)
    with gptserve.load(module, context=CONTEXT, tokenizer=CHARACTERS, backend=asked, device="cpu") as model:
        assert module.training
        for parameter in module.parameters():
            parameter.data.normal_()
        answer = model.generate("abc", **GREEDY)
        assert (model.backend, answer.model) == (backend, kind.__name__)
    assert answer.text == "".join(CHARACTERS[id_] for id_ in greedy(built(kind), [0, 1, 2], 9))


@pytest.mark.parametrize(
    ("convert", "saved", "served"),
    [
        (lambda module: module.bfloat16(), {torch.bfloat16}, "bfloat16"),
        (lambda module: module.half(), {torch.float16}, "float32"),
        (lambda module: next(module.children()).bfloat16(), {torch.bfloat16, torch.float32}, "float32"),
    ],
    ids=["bfloat16", "float16", "mixed"],
)
def test_a_module_keeps_its_precision(convert, saved, served, tmp_path):
    module, path = built(classes.Tiny), tmp_path / "mine.safetensors"
    convert(module)
    gptserve.save(module, path, context=CONTEXT)
    weights = read_safetensors(path)[0]
    assert {weights[name].dtype for name, _ in module.named_parameters()} == saved
    assert all(torch.equal(weights[name], parameter) for name, parameter in module.named_parameters())
    with gptserve.serve(module, **QUICK | {"backend": "auto", "device": "cpu"}) as server:
        assert httpx.get(f"{server.url}/health", trust_env=False).json()["dtype"] == served
        assert post(server).status_code == 200


def test_a_transformers_model_brings_its_context_and_its_eos():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=37, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0)
    config.eos_token_id, config.initializer_range = 5, 0.5
    module = GPT2LMHeadModel(config)
    with gptserve.load(module, backend="module") as model:
        answer = model.generate([1, 2], max_new_tokens=50, temperature=0, ignore_eos=True)
        assert model.generate([1], logit_bias={5: 100}).finish_reason == "stop"
    ids = torch.tensor([[1, 2, *answer.token_ids[:-1]]])
    assert ids.shape[1] in (11, 12)
    assert module.eval()(ids).logits[0, 1:].argmax(-1).tolist() == answer.token_ids


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (built(classes.Tiny), {"heads": 2}, "heads: it is only for a checkpoint file"),
        (built(classes.Tiny), {"context": 0}, "context: .* greater than or equal to 1"),
        (built(classes.Tiny), {"call": 3}, "call: .* callable"),
        (built(classes.Unmasked), {"backend": "module"}, "not causal"),
        (None, {"call": print}, "call: it is only for a torch module"),
        (None, {"backend": "module"}, "came without one"),
        (built(classes.Tiny).state_dict(), {}, "OrderedDict"),
    ],
)
def test_mistakes_are_named(model, keywords, message):
    with pytest.raises(GptserveError, match=message):
        gptserve.load(model, **keywords)


def test_a_server_starts_inside_a_running_loop_and_leaves_nothing_behind():
    module, threads = built(classes.Recurrent), set(threading.enumerate())

    async def cell():
        with gptserve.serve(module, name="mine", **QUICK) as server:
            return server, post(server).json()

    server, answer = asyncio.run(cell())
    assert (answer["model"], answer["token_ids"]) == ("mine", greedy(module, [0, 1, 2], 9))
    assert server.url.startswith("http://127.0.0.1:")
    with pytest.raises(httpx.ConnectError):
        post(server)
    server.close()
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_server_starts_off_the_main_thread_and_asks_for_the_key_in_the_environment(monkeypatch):
    monkeypatch.setenv("GPTSERVE_API_KEY", "sesame")
    with (
        ThreadPoolExecutor() as pool,
        pool.submit(gptserve.serve, built(classes.Tiny), **QUICK).result() as server,
    ):
        assert post(server).status_code == 401
        assert post(server, authorization="Bearer sesame").status_code == 200


def test_a_failed_start_is_raised_in_the_caller_and_frees_the_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        settings = QUICK | {"port": busy.getsockname()[1]}
        with pytest.raises(GptserveError, match="cannot listen"):
            gptserve.serve(built(classes.Tiny), **settings)
    with pytest.raises(GptserveError, match="not causal"):
        gptserve.serve(built(classes.Unmasked), **settings)
    with gptserve.serve(backend="reference", block=False, port=settings["port"]) as server:
        assert post(server).json()["model"] == "shakespeare"


SCRIPT = """
import gptserve, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
assert "torch" not in sys.modules
from tests.importing.modules.classes import Tiny, built
gptserve.serve(built(Tiny), port=0, backend="module")
print("after")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_blocking_server_says_where_it_is_and_returns_on_a_signal(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1], **pipes) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Ready at")).split()[-1]
            assert httpx.get(f"{url}/health", trust_env=False).status_code == 200
            process.send_signal(number)
            assert (process.communicate(timeout=30)[0], process.returncode) == ("after\n", 0)
        finally:
            process.kill()
