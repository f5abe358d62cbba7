import pytest

from gptserve_model.training import data
from tests.training.fruit import TEXT


@pytest.fixture(autouse=True)
def own_token_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(data, "user_cache_path", lambda *_, **__: folder)
    return folder / "corpora"


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "fruit.txt").write_text(TEXT)
    return tmp_path / "fruit.txt"
