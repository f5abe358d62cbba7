"""A checkpoint is tested once, and again whenever something changes that could change the result."""

import logging
import os

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gptserve_model.errors import ModelError
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model
from tests.importing.checking import assert_same_model, save_reference, through_source
from tests.importing.homemade import Homemade
from tests.importing.test_losses import FLAGS, NO_EXTRAS, WRONG_ORDERS, text_file, vocabulary_file
from tests.importing.trained import TEXT, build, source, trained


class ForwardPasses(TorchFunctionMode):
    """Notices whether any model is run while it is open, and calls `on_first` when one is."""

    def __init__(self, on_first=lambda: None):
        super().__init__()
        self.seen, self.on_first = False, on_first

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and not self.seen:
            self.seen = True
            self.on_first()
        return func(*args, **(kwargs or {}))


def start(folder, on_first=lambda: None, **settings):
    """The model, and whether it was tested."""
    with ForwardPasses(on_first) as passes:
        return load_model(folder / "ckpt.pt", ImportSettings(**settings)), passes.seen


@pytest.fixture
def settings(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "ckpt.pt")
    return FLAGS | {"tokenizer": vocabulary_file(tmp_path), "text": text_file(tmp_path, TEXT[1000:2500])}


def test_a_second_start_runs_no_model_and_says_all_that_the_first_found(settings, tmp_path, caplog):
    settings["heads"] = 4
    caplog.set_level(logging.WARNING, "gptserve_model")
    first, was_tested = start(tmp_path, **settings)
    warnings = caplog.messages
    assert was_tested
    assert "Check --heads" in warnings[0] and "Unproven: " in warnings[1]

    caplog.clear()
    caplog.set_level(logging.INFO, "gptserve_model")
    second, was_tested = start(tmp_path, **settings)
    assert not was_tested
    assert [text for _, level, text in caplog.record_tuples if level == logging.WARNING] == warnings
    assert "The loss on your text is" in caplog.text
    assert second.architecture == first.architecture
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=0)


def test_other_settings_text_or_weights_are_tested_again(settings, tmp_path):
    assert start(tmp_path, **settings)[1]
    settings["heads"] = 4
    assert start(tmp_path, **settings)[0].architecture.heads == 4
    text_file(tmp_path, TEXT[3000:4500])
    assert start(tmp_path, **settings)[1]
    before = (tmp_path / "ckpt.pt").stat()
    torch.save(trained(30).state_dict(), tmp_path / "ckpt.pt")
    os.utime(tmp_path / "ckpt.pt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(tmp_path, **settings)[1]
    assert not start(tmp_path, **settings)[1]


def test_a_vocabulary_that_became_wrong_is_refused_at_every_start(settings, tmp_path):
    start(tmp_path, **settings)
    vocabulary_file(tmp_path, WRONG_ORDERS["ignoring case"])
    for _ in range(2):
        with pytest.raises(ModelError, match="does not explain your text"):
            start(tmp_path, **settings)


def test_a_checkpoint_that_is_saved_during_its_tests_is_tested_again(settings, tmp_path):
    later = trained(30).state_dict()
    start(tmp_path, lambda: torch.save(later, tmp_path / "ckpt.pt"), **settings)
    assert start(tmp_path, **settings)[1]


def test_the_placement_that_logits_chose_is_kept_until_they_change(tmp_path):
    theirs = Homemade()
    swapped = {"wte.weight": "lm_head.weight", "lm_head.weight": "wte.weight"}
    torch.save({swapped.get(name, name): t for name, t in theirs.state.items()}, tmp_path / "ckpt.pt")
    settings = {"tokenizer": "none", "reference": save_reference(tmp_path, theirs)}
    for is_first in (True, False):
        ours, was_tested = start(tmp_path, **settings)
        assert was_tested == is_first
        assert_same_model(ours, theirs)
    save_reference(tmp_path, Homemade(activation="relu"))
    assert start(tmp_path, **settings)[0].architecture.activation == "relu"


def test_the_authors_code_runs_at_every_start(tmp_path):
    given = {"heads": 2, "context": 16, "set": [*NO_EXTRAS, "ROPE_BASE=100.0"]}
    through_source(tmp_path, build(source()), source(), **given)
    edited = source().replace("nn.ReLU", "nn.SiLU")
    (tmp_path / "model.py").write_text(edited)
    assert_same_model(
        start(tmp_path, source=tmp_path / "model.py", tokenizer="none", **given)[0], build(edited)
    )
