import pytest
import torch

from gptserve_model.storage import cache
from gptserve_model.training import validation
from gptserve_model.training.sampling import sample_text
from gptserve_model.training.saving import metrics_log
from tests.training.fruit import TEXT


@pytest.fixture(autouse=True)
def own_token_cache(new_cache_home, monkeypatch):
    home = new_cache_home()
    monkeypatch.setattr(cache, "user_cache_path", lambda *_, **__: home / "gptserve")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))  # Child processes go by this.
    return home / "gptserve" / "corpora"


@pytest.fixture
def threads():
    return 1


@pytest.fixture(autouse=True)
def fixed_thread_count(threads, monkeypatch):
    """It holds for child processes too, because the order of a sum follows the count."""
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="session")
def blank_picture():
    return metrics_log.plot_losses([])


@pytest.fixture
def brief_reports(blank_picture, monkeypatch):
    """Samples of one token, and one picture with the reports after it. Real ones take most of a short run."""
    monkeypatch.setattr(validation, "sample_text", lambda *given: sample_text(*given[:3], 1, given[4]))
    monkeypatch.setattr(metrics_log, "plot_losses", lambda reports: blank_picture + repr(reports).encode())


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "fruit.txt").write_text(TEXT)
    return tmp_path / "fruit.txt"
