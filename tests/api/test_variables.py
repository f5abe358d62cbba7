"""The GPTSERVE_ environment variables."""

import os
import re
from pathlib import Path

import pytest

from gptserve.api.settings import ServerSettings
from gptserve.api.variables import read_variables


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPTSERVE_")]:
        monkeypatch.delenv(name)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"GPTSERVE_{name}", value)

    return set_variables


def test_variables_become_settings(environment):
    environment(MAX_BATCH="3", PREFIX_CACHE="false", ALLOWED_HOST="a.example, b.example", API_KEY='["x"]')
    settings = ServerSettings(**read_variables())
    assert (settings.max_batch, settings.prefix_cache) == (3, False)
    assert settings.allowed_host == ["a.example", "b.example"]
    assert [key.get_secret_value() for key in settings.api_key] == ['["x"]']


def test_the_model_and_the_options_of_an_import_have_variables_too(environment):
    environment(MODEL="mine.pt, runs", SET="heads=4  activation=relu")
    assert read_variables() == {"model": ["mine.pt", "runs"], "set": ["heads=4", "activation=relu"]}


def test_compose_passes_on_each_option_that_the_container_does_not_settle():
    compose = (Path(__file__).parents[2] / "docker-compose.yml").read_text()
    passed = {name.lower() for name in re.findall(r"- GPTSERVE_(\w+)", compose)}
    assert ServerSettings.model_fields.keys() - passed == {"host", "port", "device", "drain_seconds"}


def test_empty_unknown_and_unprefixed_variables_count_for_nothing(environment, monkeypatch):
    environment(PORT="", MODEL="", SET="", NO_SUCH_OPTION="1")
    monkeypatch.setenv("HOST", "elsewhere.example")
    monkeypatch.setenv("host", "elsewhere.example")
    assert read_variables() == {}
