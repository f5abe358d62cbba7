"""Ways in which servers of this kind fail their users, on real sockets and processes.

docs/promises.md lists these beside the ones that other files hold.
"""

import gc
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from gptserve.api.streaming import event_stream
from gptserve.engine.request import Request
from gptserve_model.formats.checkpoint import save_checkpoint
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.api.test_openai import sdk_of
from tests.support.clients import ENDLESS, MODEL, SEEDED, TOKENIZER, post_raw, read_events, undisturbed
from tests.support.models import random_model, reciting_model
from tests.support.running import GPTSERVE, server_process, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
BYTES = [TOKENIZER.id_of(f"<0x{byte:02X}>") for byte in range(256)]


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, max_batch=8, max_queue=256) as client:
        yield client


@pytest.mark.parametrize("script", ["雪🦊é".encode(), random.Random(0).randbytes(40)], ids=["text", "random"])
def test_bytes_that_are_cut_anywhere_stream_as_the_plain_answer(script):
    model = reciting_model([BYTES[byte] for byte in script], TOKENIZER)
    with serving(model, speculation=False, limits={"run_rows": 0}) as client:
        for limit in range(1, len(script) + 1):
            body = {"prompt": "a", "max_tokens": limit}
            events = read_events(client, "POST", "/generate", json=body)[:-1]
            streamed = "".join(event.json()["text"] for event in events)
            assert streamed == client.post("/generate", json=body).json()["text"]
            assert streamed == script[:limit].decode(errors="replace")


def test_the_openai_package_waits_through_pings_and_sees_no_id(client, monkeypatch):
    monkeypatch.setattr(event_stream, "BRIEF_SECONDS", 0.005)
    monkeypatch.setattr(event_stream, "PING_SECONDS", 0.005)
    step, options = client.engine.runner.step, {"model": "any", "prompt": "a", "seed": 1, "max_tokens": 3}
    monkeypatch.setattr(client.engine.runner, "step", lambda chunks: time.sleep(0.1) or step(chunks))
    sdk = sdk_of(client)
    streamed = "".join(chunk.choices[0].text for chunk in sdk.completions.create(**options, stream=True))
    assert streamed == sdk.completions.create(**options).choices[0].text
    lines = client.post("/v1/completions", json=options | {"stream": True}).text.split("\n")
    assert {line.partition(" ")[0] for line in lines} == {":", "data:", ""}


@pytest.mark.parametrize(
    ("extreme", "same"),
    [
        ({"temperature": 1e-40}, {"temperature": 0}),
        ({"top_p": 1e-9}, {"temperature": 0}),
        ({"top_k": 2**31}, {}),
    ],
)
def test_extreme_numbers_that_mean_something_work(client, extreme, same):
    with undisturbed(client):
        first, second = (client.post("/generate", json=SEEDED | one).json() for one in (extreme, same))
    assert first["token_ids"] == second["token_ids"]


def test_a_character_that_the_tokenizer_lacks_is_a_400():
    lacking = Tokenizer(TOKENIZER.definition.replace('"byte_fallback":true', '"byte_fallback":false'))
    with serving(random_model(lacking)) as client, undisturbed(client):
        error = client.post("/generate", json={"prompt": "a雪"}).json()["error"]
    assert (error["param"], error["code"]) == ("prompt", "invalid_request")
    assert "u96ea" in error["message"]


def test_scoring_has_its_last_entry_when_the_new_token_is_eos():
    with serving(reciting_model([1, 2, 9], eos_ids=(9,))) as client:
        options = {"model": "any", "prompt": [0, 5, 2], "echo": True, "logprobs": 1, "max_tokens": 1}
        (choice,) = sdk_of(client).completions.create(**options, extra_body={"top_k": 1}).choices
    assert choice.finish_reason == "stop"
    assert choice.logprobs.token_logprobs == [None, pytest.approx(-50), pytest.approx(0), pytest.approx(0)]


def test_two_thousand_hang_ups_leave_nothing_behind(client, caplog):
    def requests_in_memory():
        gc.collect()
        return sum(type(one) is Request for one in gc.get_objects())

    before = requests_in_memory()
    with undisturbed(client):
        for round_ in range(200):  # They go ten at a time, so that some are queued.
            bodies = [ENDLESS | {"stream": n % 2 == 0, "n": 1 + n % 3} for n in range(10)]
            sent = [post_raw(client, one, 5 * (n == 7), b"/v1/completions") for n, one in enumerate(bodies)]
            time.sleep(round_ % 6 / 1000)
            for connection in sent:
                connection.close()
    # The engine's thread remembers its last message.
    wait_until(lambda: requests_in_memory() <= before + 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_an_engine_that_dies_fails_its_requests_and_the_process():
    sabotage = "from gptserve.engine.decoding.sampler import Sampler as S; d = S.spec; "
    sabotage += (
        "S.spec = lambda self: d(self) if self.seed != 13 else 1 / 0; import gptserve.cli as c; c.main()"
    )
    with server_process(command=[sys.executable, "-c", sabotage]) as (process, client):
        with client.stream(
            "POST", "/generate", json=ENDLESS | {"stream": True, "ignore_eos": True}
        ) as stream:
            lines = stream.iter_lines()
            next(lines)
            assert client.post("/generate", json={"prompt": "a", "seed": 13}).status_code == 503
            assert "the engine has failed" in [line for line in lines if line][-1]
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "ZeroDivisionError" in log


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_kill_in_the_middle_of_a_save_leaves_the_previous_checkpoint(tmp_path):
    path = tmp_path / "mine.safetensors"
    save_checkpoint(MODEL, path)
    code = "import os, sys, pathlib; from gptserve_model.storage.files import write_atomically as write; "
    code += "os.fsync = lambda _: os.kill(os.getpid(), 9); write(pathlib.Path(sys.argv[1]), b'half a model')"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert load_model(path).graph == MODEL.graph
    assert list(tmp_path.glob("*.safetensors")) == [path]


def test_training_reads_utf8_in_the_c_locale(tmp_path):
    (tmp_path / "texts" / "more").mkdir(parents=True)
    (tmp_path / "texts" / "more" / "雪.txt").write_bytes("café 雪\n".encode() * 200)
    command = [*GPTSERVE, "train", "texts", "--out", "m.safetensors"]
    command += ["--steps", "2", "--layers", "1", "--context", "8"]
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | plain, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert len(load_model(tmp_path / "m.safetensors").tokenizer.encode("é雪")) == 2
