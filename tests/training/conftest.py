import pytest
import torch

from gptserve_model.storage import cache
from tests.training.fruit import TEXT


@pytest.fixture(autouse=True)
def own_token_cache(new_cache_home, monkeypatch):
    home = new_cache_home()
    monkeypatch.setattr(cache, "user_cache_path", lambda *_, **__: home / "gptserve")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))  # Child processes go by this.
    return home / "gptserve" / "corpora"


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """Here and in child processes, whatever earlier tests left: the order of a sum follows the count."""
    torch.set_num_threads(2)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "fruit.txt").write_text(TEXT)
    return tmp_path / "fruit.txt"
