"""Requests that schemathesis makes up from the server's own OpenAPI document never get a 5xx."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gptserve_model.config import GenerationDefaults
from tests.support.clients import MODEL, undisturbed
from tests.support.running import serving

pytestmark = pytest.mark.slow
# With `stop`, no made-up request runs for long.
DEFAULTS = GenerationDefaults(chat_template="{{ messages[-1].content }}", on_context_full="stop")


@pytest.mark.parametrize("seed", [1, 2])
def test_made_up_requests(seed, tmp_path, caplog):
    with serving(replace(MODEL, defaults=DEFAULTS), max_queue=256) as client, undisturbed(client):
        options = ["--seed", str(seed), "--max-examples", "60", "--checks", "not_a_server_error"]
        options += ["--generation-database", "none", "--suppress-health-check", "all", "--no-color"]
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            str(client.base_url.join("/openapi.json")),
        ]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
