"""Several models and folders on one server."""

import os
from contextlib import contextmanager

import pytest

from gptserve.backends.settings import RunnerSettings
from gptserve.hosting import watcher
from gptserve.hosting.lineup import open_catalog
from gptserve.hosting.names import ServedNames
from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import ImportSettings
from tests.hosting.test_catalog import completion, said, save, served
from tests.support.models import DATA
from tests.support.running import server_process, serving_catalog, wait_until


@pytest.fixture(autouse=True)
def two_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    monkeypatch.chdir(tmp_path)
    for run, letter in [("one", "a"), ("two", "b")]:
        (tmp_path / run).mkdir()
        save(tmp_path / run, "best", letter)


@contextmanager
def serving_all(*sources, **importing):
    with (
        open_catalog(list(sources), ImportSettings(**importing), RunnerSettings(device="cpu"), 8) as catalog,
        serving_catalog(catalog) as client,
    ):
        yield client


def test_files_of_one_name_get_their_folders_and_are_each_watched(tmp_path):
    with serving_all("two/best.safetensors", "one/best.safetensors") as client:
        assert served(client) == ["two/best", "one/best"]
        assert (said(client), said(client, model="one/best")) == ("bbb", "aaa")
        assert completion(client, "best").status_code == 404
        save(tmp_path / "one", "best", "c")
        wait_until(lambda: said(client, model="one/best") == "ccc")
        assert said(client, model="two/best") == "bbb"


def test_a_name_never_passes_to_a_model_that_comes_later(tmp_path):
    save(tmp_path / "one", "last", "c")
    with serving_all("one", "two", "one/last.safetensors") as client:
        assert served(client) == ["one/best", "two/best", "last"]
        (tmp_path / "one" / "last.safetensors").unlink()
        save(tmp_path / "two", "last", "d")
        wait_until(lambda: served(client) == ["one/best", "two/best", "two/last"])
        assert completion(client, "last").status_code == 404


def test_a_link_to_a_folder_may_move(tmp_path):
    (tmp_path / "current").symlink_to("one")
    with serving_all("current") as client:
        (tmp_path / "new").symlink_to("two")
        (tmp_path / "new").replace(tmp_path / "current")
        wait_until(lambda: said(client, model="best") == "bbb")


def test_names_take_as_few_folders_as_tell_them_apart():
    locations = [("", "a", "out", "m"), ("", "b", "out", "m"), ("", "us", "m"), ("us/m",), ("", "a", "n")]
    names = ServedNames().assign(locations)
    assert list(names.values()) == ["a/out/m", "b/out/m", "/us/m", "us/m", "n"]


@pytest.mark.parametrize("sources", [("one", "./one/"), ("one/best.safetensors", "one/best.pt")])
def test_twins_are_refused(sources, tmp_path):
    (tmp_path / "one" / "best.pt").touch()
    with pytest.raises(GptserveError, match="would have one name"), serving_all(*sources):
        pass


def test_a_folder_of_models_is_no_twin_of_a_file(tmp_path):
    save(tmp_path, "one", "c")
    with serving_all("one.safetensors", "one") as client:
        assert served(client) == ["one", "best"]


def test_the_options_of_an_import_go_to_the_file_that_needs_them():
    options = {"reference": DATA / "learned" / "expected.safetensors", "tokenizer": "none"}
    with serving_all("one", str(DATA / "learned" / "checkpoint.pt"), **options) as client:
        assert served(client) == ["best", "checkpoint"]
    with pytest.raises(GptserveError, match="is only for"), serving_all("one/best.safetensors", **options):
        pass


def test_the_command_line_and_the_variable_take_several(tmp_path):
    save(tmp_path, "a, b", "c")
    environment = os.environ | {"GPTSERVE_MODEL": "two, one/best.safetensors\na, b.safetensors"}
    with server_process(env=environment) as (_, client):
        assert served(client) == ["two/best", "one/best", "a, b"]
    with server_process("one", "a, b.safetensors", env=environment) as (_, client):
        assert served(client) == ["best", "a, b"]
