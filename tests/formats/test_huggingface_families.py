"""Families that differ in kind, and those that no graph can hold. benchmarks/families.py runs them all."""

import logging

import pytest
import torch

import gptserve
from gptserve.cli import evaluate, export, importer
from gptserve_model.errors import ModelError
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.training.settings import TrainSettings
from tests.support.families import CONTEXT, tiny_family
from tests.support.running import all_logits, open_runner

SHORT, LONG = [1.0, 1.1, 1.2, 1.3], [1.0, 2.0, 4.0, 8.0]


def assert_same_over_the_context(theirs, ours, length=CONTEXT):
    ids = torch.randint(ours.info.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    with open_runner(ours) as runner, torch.no_grad():
        found = torch.tensor(all_logits(runner, ids.tolist(), chunk=length))
        expected = theirs(ids[None]).logits[0]
    torch.testing.assert_close(found.log_softmax(-1), expected.log_softmax(-1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("gemma2", {"attn_logit_softcapping": 0.5}, id="windows and soft caps"),
        pytest.param("gpt_neox", {}, id="partial rotation"),
        pytest.param("mpt", {}, id="biases by distance"),
        pytest.param("lfm2", {}, id="convolutions"),
        pytest.param("deepseek_v3", {}, id="latent attention and experts"),
    ],
)
def test_a_family_gives_what_transformers_gives(family, changes, tmp_path):
    theirs = tiny_family(family, **changes)
    theirs.save_pretrained(tmp_path)
    ours = load_model(tmp_path)
    assert (type(ours), ours.info.context) == (Model, CONTEXT)
    assert_same_over_the_context(theirs, ours)


def test_positions_that_skip_padding_are_counted(tmp_path):
    theirs = tiny_family("roberta", vocab_size=6)  # One token in six is the padding.
    theirs.save_pretrained(tmp_path)
    ours = load_model(tmp_path)
    assert (type(ours), ours.info.context) == (Model, CONTEXT - 2)
    assert_same_over_the_context(theirs, ours, CONTEXT - 2)


def longrope(folder, short):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": LONG}
    theirs = tiny_family("phi3", rope_parameters=rope)
    theirs.save_pretrained(folder)
    return theirs


def test_longrope_has_a_graph_as_far_as_its_keys_stay_the_same(tmp_path, caplog):
    theirs = longrope(tmp_path, SHORT)
    recorded, whole = load_model(tmp_path), load_model(tmp_path, record=False)
    assert (type(recorded), recorded.info.context, whole.info.context) == (Model, 16, CONTEXT)
    assert "--backend module has all 48" in caplog.text
    assert_same_over_the_context(theirs, recorded, 16)
    assert_same_over_the_context(theirs, whole)


def test_longrope_with_one_set_of_factors_keeps_its_context(tmp_path):
    theirs = longrope(tmp_path, LONG)
    assert_same_over_the_context(theirs, load_model(tmp_path))


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    folder, theirs = tmp_path_factory.mktemp("rwkv"), tiny_family("rwkv")
    theirs.save_pretrained(folder)
    return theirs, folder


def test_a_recurrence_is_served_by_its_module_and_is_not_traced_again(recurrent, caplog, monkeypatch):
    theirs, folder = recurrent
    first = load_model(folder)
    assert isinstance(first, ModuleModel) and "modeling_rwkv.py" in first.reason
    assert_same_over_the_context(theirs, first)
    monkeypatch.setattr("gptserve_model.importing.recording.record.record", pytest.fail)
    caplog.clear()
    with caplog.at_level(logging.INFO), gptserve.load(folder) as model:
        assert model.backend == "module"
    assert caplog.text.count(first.reason) == 1


def test_commands_that_need_a_graph_say_so(recurrent, tmp_path):
    folder = str(recurrent[1])
    (tmp_path / "text.txt").write_text("some text")
    for command in (
        lambda: export.run(folder, tmp_path / "out"),
        lambda: evaluate.run.__wrapped__(folder, tmp_path / "text.txt", settings=TrainSettings()),
    ):
        with pytest.raises(ModelError, match=r"can be served, but not .*modeling_rwkv\.py"):
            command()
    with pytest.raises(ModelError, match=r"cannot save .*modeling_rwkv\.py.*\nIt can still be served"):
        importer.run.__wrapped__(folder, tmp_path / "a.safetensors", importing=ImportSettings())
