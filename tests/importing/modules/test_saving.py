import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gptserve
from gptserve_model.errors import ModelError, RecordingError
from gptserve_model.formats.checkpoint import load_checkpoint
from gptserve_model.importing.vocabularies import open_vocabulary
from tests.importing.modules import classes
from tests.importing.modules.classes import CHARACTERS, CONTEXT, built, greedy


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_holds(path, module):
    torch.testing.assert_close(torch.load(path), dict(module.state_dict()), atol=0, rtol=0)


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_a_saved_module_answers_as_it_did_and_may_be_saved_again():
    module, path = built(classes.LastWithoutTargets), "runs/mine.safetensors"
    for _ in range(2):
        module.head.weight.data.normal_()
        gptserve.save(module.train(), path, tokenizer=CHARACTERS, eos_ids=36, chat_template="{{ messages }}")
        assert module.training
        assert files() == [path]
        with gptserve.load(path, backend="reference") as model:
            answer = model.generate("abc", max_new_tokens=9, temperature=0, ignore_eos=True)
        assert answer.token_ids == greedy(module, [0, 1, 2], 9)
    defaults = load_checkpoint(Path(path)).defaults
    assert (defaults.eos_ids, defaults.chat_template) == ((36,), "{{ messages }}")


def test_a_module_with_no_graph_leaves_its_weights_its_tokenizer_and_a_command():
    module = built(classes.Recurrent)
    with pytest.raises(RecordingError, match=r"classes.py") as raised:
        gptserve.save(module, "mine.safetensors", context=CONTEXT, tokenizer=CHARACTERS)
    assert shlex.split(str(raised.value).splitlines()[-1]) == [
        *("gptserve", "serve", "mine.state.pt", "--source", f"{classes.__file__}:Recurrent"),
        *("--context", str(CONTEXT), "--tokenizer", "mine.tokenizer.json"),
    ]
    assert files() == ["mine.state.pt", "mine.tokenizer.json"]
    assert_holds("mine.state.pt", module)
    assert open_vocabulary("mine.tokenizer.json").tokenizer.encode("cab") == [2, 0, 1]


@pytest.mark.parametrize(
    ("kind", "path", "keywords", "cause", "kept"),
    [
        (classes.Unmasked, "mine.safetensors", {}, "not causal", "mine.state.pt"),
        (classes.Tiny, "new/mine.safetensors", {"tokenizer": 5}, "not a tokenizer", "new/mine.state.pt"),
        (classes.Tiny, "mine.safetensors", {"contxt": 8}, "contxt: unknown field", "mine.state.pt"),
        (classes.Tiny, "mine.safetensors", {"eos_ids": 99}, "outside the vocabulary", "mine.state.pt"),
        (classes.Tiny, "mine.pt", {}, "ends in .safetensors", "mine.state.pt"),
        (classes.Tiny, None, {}, "TypeError", "model.state.pt"),
    ],
)
def test_no_mistake_loses_the_weights(kind, path, keywords, cause, kept):
    module = built(kind)
    with pytest.raises(ModelError, match=f"(?s){cause}.*gptserve serve {kept}"):
        gptserve.save(module, path, **keywords)
    assert files() == [kept]
    assert_holds(kept, module)


def test_no_file_of_the_users_is_replaced():
    module, theirs = built(classes.Tiny), [Path("mine.safetensors"), Path("mine.state.pt")]
    for path in theirs:
        path.write_text("months of work")
    with pytest.raises(ModelError, match="is not a gptserve checkpoint"):
        gptserve.save(module, "mine.safetensors")
    assert {path.read_text() for path in theirs} == {"months of work"}
    assert_holds("mine-2.state.pt", module)


def test_the_working_folder_stands_in_for_one_that_cannot_be_made():
    module = built(classes.Unmasked)
    Path("runs").write_text("a file")
    with pytest.raises(ModelError, match=r"safe in mine\.state\.pt"):
        gptserve.save(module, "runs/mine.safetensors")
    assert_holds("mine.state.pt", module)


def test_the_weights_are_on_disk_before_the_module_runs_and_stay_after_ctrl_c():
    module = built(classes.Tiny)

    def interrupted(module, ids):
        raise KeyboardInterrupt(files())

    with pytest.raises(KeyboardInterrupt, match=r"gptserve serve mine\.state\.pt") as raised:
        gptserve.save(module, "mine.safetensors", context=CONTEXT, call=interrupted)
    assert raised.value.args == (["mine.state.pt"],)
    assert_holds("mine.state.pt", module)


RANK = """
import sys, torch, gptserve
from tests.importing.modules.classes import Tiny, built
rank, store = int(sys.argv[1]), torch.distributed.FileStore(sys.argv[2], 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
module = torch.nn.parallel.DistributedDataParallel(built(Tiny))
gptserve.save(module, f"{sys.argv[3]}/rank{rank}.safetensors")
module(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_only_the_first_rank_writes_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    arguments, root = [tmp_path / "store", tmp_path / "out"], Path(__file__).parents[3]
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, rank, *arguments], cwd=root) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert [path.name for path in Path("out").iterdir()] == ["rank0.safetensors"]
    assert "head.weight" in load_checkpoint(Path("out/rank0.safetensors")).weights
