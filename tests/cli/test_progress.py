"""Progress bars are for a person at a terminal, and for nobody else."""

import json
import os
import re

import pytest

from tests.formats.test_huggingface_hub import hub  # noqa: F401
from tests.hosting.test_catalog import save
from tests.support.folders import save_tiny
from tests.support.running import server_process
from tests.support.terminals import on_a_terminal

pytestmark = [pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal"), pytest.mark.slow]


@pytest.fixture
def model(tmp_path):
    save(tmp_path, "new", "a")
    return tmp_path / "new.safetensors"


def test_a_first_start_shows_its_work_and_a_cached_one_has_none(model):
    for first in (True, False):
        with on_a_terminal("serve", model, "--port", 0, "--dtype", "int8") as terminal:
            shown = terminal.read_until("Ready at")
        assert ("Packing weights" in shown, "Quantizing weights" in shown, "\x1b" in shown) == (first,) * 3
        assert "Loaded new" in shown


def test_a_download_and_a_conversion_are_shown_only_the_first_time(hub, tmp_path, monkeypatch):  # noqa: F811
    save_tiny("llama", tmp_path / "tiny")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with on_a_terminal("serve", "us/tiny", "--port", 0) as terminal:
        shown = terminal.read_until("Ready at")
    assert re.search(r"model.safetensors: +\d+%", shown) and "Converting us/tiny" in shown
    with on_a_terminal("serve", "us/tiny", "--port", 0) as terminal:
        assert "%" not in terminal.read_until("Ready at")


def test_a_json_log_has_none_even_on_a_terminal(model):
    with on_a_terminal("serve", model, "--port", 0, "--log-format", "json") as terminal:
        lines = (terminal.read_until("Ready at") + terminal.read_until("\n")).splitlines()
    assert [json.loads(line)["message"].split()[0] for line in lines] == ["Loaded", "Ready"]


def test_a_pipe_gets_none(model):
    with server_process(str(model), env=os.environ | {"FORCE_COLOR": "1"}) as (_, client):
        assert [line.split()[0] for line in client.startup_log.splitlines()] == ["Loaded", "Ready"]
