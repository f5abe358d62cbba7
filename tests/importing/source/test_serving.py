"""An author's own checkpoint, served with no graph, after a failed save, and while its script rewrites it."""

import io
import shlex
import sys
from pathlib import Path

import pytest
import torch

import gptserve
from gptserve.backends.settings import RunnerSettings
from gptserve.cli import importer
from gptserve.hosting import watcher
from gptserve.hosting.lineup import open_catalog
from gptserve_model.errors import ModelError, RecordingError
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.storage.files import read_when_whole
from tests.importing.homemade import Homemade
from tests.importing.source.authors import WITH_DEFAULTS, defined
from tests.importing.test_names import FLAGS
from tests.support.running import serving_catalog, wait_until

RECURRENT = """
from dataclasses import dataclass
from torch import nn

@dataclass
class Config:
    width: int = 256
    sharpness: float = 1.0

class Recurrent(nn.Module):
    def __init__(self, config, passes=1):
        super().__init__()
        print("building")
        self.config, self.passes = config, passes
        self.tokens, self.head = nn.Embedding(5, config.width), nn.Linear(config.width, 5)
        self.gru = nn.GRU(config.width, config.width, batch_first=True)

    def forward(self, ids):
        x = self.tokens(ids)
        for _ in range(self.passes):
            x = self.gru(self.config.sharpness * x)[0]
        return 9 * self.head(x)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keywords_of(command):
    """The checkpoint and the keywords of `gptserve.load` that a `gptserve serve` command amounts to."""
    _, verb, checkpoint, *words = shlex.split(command)
    assert verb == "serve"
    pairs = [(flag[2:], value) for flag, value in zip(words[::2], words[1::2], strict=True)]
    return checkpoint, dict(pairs) | {"set": [value for name, value in pairs if name == "set"]}


def test_the_command_of_a_failed_save_serves_and_so_does_that_of_a_failed_import(monkeypatch, said):
    Path("rnn.py").write_text(RECURRENT)
    monkeypatch.syspath_prepend(".")
    theirs = __import__("rnn")
    torch.manual_seed(0)
    module = theirs.Recurrent(theirs.Config(8, 3.0), passes=2).eval()
    with pytest.raises(RecordingError) as failed_save:
        gptserve.save(module, "mine.safetensors", context=12, tokenizer=list("abcde"))
    del sys.modules["rnn"]
    checkpoint, keywords = keywords_of(str(failed_save.value).splitlines()[-1])

    with pytest.raises(
        RecordingError, match=r"(?s)cannot save .*rnn.py.*can still be served"
    ) as failed_import:
        importer.run(
            checkpoint=checkpoint,
            out=Path("out.safetensors"),
            **dict.fromkeys(ImportSettings.model_fields) | keywords,
        )
    assert keywords_of(str(failed_import.value).splitlines()[-1]) == (checkpoint, keywords)
    assert not Path("out.safetensors").exists()

    said.clear()
    with gptserve.load(checkpoint, **keywords) as model:
        answer = model.generate("abc", max_tokens=8, temperature=0, logprobs=0)
        assert model.backend == "module"
    ids = torch.tensor([0, 1, 2, *answer.token_ids])
    wanted = module(ids[None, :-1])[0, 2:].log_softmax(-1).amax(-1)
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(wanted.tolist(), abs=1e-5)
    assert said.text.count("rnn.py:") == 1


def with_source(seed):
    Path("model.py").write_text(WITH_DEFAULTS)
    kind = defined(WITH_DEFAULTS)
    torch.manual_seed(seed)
    module = kind(9, 32, 8, 16)
    return module.state_dict(), module, {"source": "model.py", "heads": 8}


def with_flags(seed):
    theirs = Homemade(qkv="split")
    theirs.state["lm_head.weight"] = theirs.state["lm_head.weight"] * (1 + seed)
    return theirs.state, theirs, FLAGS


@pytest.mark.parametrize("made", [with_source, with_flags])
def test_a_checkpoint_is_reloaded_once_its_script_has_written_all_of_it(made, monkeypatch, caplog):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    (first, first_model, settings), (second, second_model, _) = made(0), made(1)
    wanted = [
        float(m(torch.tensor([[1, 2]]))[0, -1].detach().log_softmax(-1).max())
        for m in (first_model, second_model)
    ]
    torch.save(first, "ckpt.pt")
    torch.save(second, whole := io.BytesIO())
    importing, running = ImportSettings(tokenizer="none", **settings), RunnerSettings(backend="reference")
    with open_catalog("ckpt.pt", importing, running, 8) as catalog, serving_catalog(catalog) as client:

        def is_serving(version):
            request = {"prompt": [1, 2], "max_tokens": 1, "temperature": 0, "logprobs": 0}
            logprob = client.post("/generate", json=request).json()["logprobs"][0]["logprob"]
            return logprob == pytest.approx(wanted[version], abs=1e-4)

        with Path("ckpt.pt").open("wb", buffering=0) as file:
            file.write(whole.getvalue()[:5000])
            wait_until(lambda: "cut short" in caplog.text)
            assert is_serving(0) and not is_serving(1)
            file.write(whole.getvalue()[5000:])
        wait_until(lambda: is_serving(1))


@pytest.mark.parametrize("first_read_fails", [False, True])
def test_a_file_that_changes_while_it_is_read_is_read_again(first_read_fails):
    path = Path("ckpt.pt")
    path.write_text("half")

    def read(path):
        if (text := path.read_text()) == "half":
            path.write_text("the whole")
            if first_read_fails:
                raise ModelError("it is cut short")
        return text

    assert read_when_whole(path, read) == "the whole"
