"""A GGUF file gives the model that was written into it."""

import sys

import pytest
import torch

from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.exporting import export_folder
from gptserve_model.loading import load_model
from tests.support.folders import assert_same_logits, save_gguf


@pytest.mark.parametrize(("kind", "dtype"), [("BF16", torch.bfloat16), ("Q8_0", torch.float32)])
def test_its_weights_and_its_tokenizer_are_read(kind, dtype, tmp_path):
    theirs = save_gguf(tmp_path / "tiny.gguf", kind)
    for neighbour in ("tokenizer.json", "config.json", "adapter_config.json"):
        (tmp_path / neighbour).write_text("of another model")
    ours = load_model(tmp_path / "tiny.gguf")
    assert_same_logits(theirs, ours)
    assert (ours.name, ours.weights["lm_head.weight"].dtype) == ("tiny", dtype)
    assert (ours.tokenizer.encode("the")[-1], ours.defaults.eos_ids) == (257, (259,))
    assert ours.defaults.chat_template == "{{ messages[0].content }}"


def test_it_is_exported_as_an_ordinary_folder(tmp_path):
    theirs = save_gguf(tmp_path / "tiny.gguf", "F16")
    export_folder(load_model(tmp_path / "tiny.gguf"), tmp_path / "out")
    assert_same_logits(theirs, load_model(tmp_path / "out"))


def test_one_that_is_cut_short_or_lacks_its_extra_is_explained(tmp_path, monkeypatch):
    save_gguf(path := tmp_path / "tiny.gguf", "F32")
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ModelError, match="GGUF file cannot be read"):
        load_model(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModelError, match=r"pip install '\.\[gguf\]"):
        load_model(path)
