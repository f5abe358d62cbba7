"""Exported folders, as transformers reads them."""

from pathlib import Path

import pytest
import torch
import transformers

from gptserve.cli import export
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.exporting import export_folder
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.models import BIASES, LLAMA, logits, random_model

TOKENIZER = Tokenizer.from_characters("ab é\n")
EOS = max(TOKENIZER.ids)


@pytest.mark.parametrize(
    "options",
    [
        {**LLAMA, "kv_heads": 2, "rotary_base": 500.0},
        {**LLAMA, "tied": False, "qkv_bias": True, "head_size": 24},
        {**LLAMA, "qk_norm": True},
        {**BIASES, "head_bias": False, "activation": "gelu_tanh", "tied": True},
        {"activation": "gelu"},
    ],
    ids=["llama", "qwen2", "qwen3", "gpt2", "gpt2 without biases"],
)
def test_transformers_gives_the_same_logits_and_tokens(options, tmp_path):
    ours, text = random_model(TOKENIZER, eos_ids=(EOS,), **options), "a bé\n雪 , ab"
    export_folder(ours, tmp_path)
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor([tokenizer.encode(text)])
    assert not any(loading.values())
    assert ids[0].tolist() == TOKENIZER.encode(text)
    assert (tokenizer.decode(ids[0]), tokenizer.eos_token_id, theirs.config.eos_token_id) == (text, EOS, EOS)
    wanted, again = logits(ours, ids), load_model(tmp_path)
    assert (theirs(ids).logits - wanted).abs().max() < 2e-5
    assert (logits(again, ids) - wanted).abs().max() < 2e-5


@pytest.mark.parametrize(
    "options", [{"positions": "sinusoidal"}, {"head_bias": True}, {"norm_placement": "post"}]
)
def test_what_transformers_lacks_is_named(options, tmp_path):
    with pytest.raises(ModelError, match=next(iter(options))):
        export_folder(random_model(**options), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("out", [".", "../link"])
def test_the_working_folder_is_filled_and_not_replaced(out, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to("here")
    monkeypatch.chdir(tmp_path / "here")
    export.run("shakespeare", Path(out))
    assert not list(Path().glob(".*"))
    torch.testing.assert_close(load_model(".").weights, load_model().weights, rtol=0, atol=0)
    with pytest.raises(ModelError, match=r"here.* exists and is not an empty folder.*a new folder"):
        export.run("shakespeare", Path(out))


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ModelError, match="not an empty folder"):
        export_folder(random_model(), tmp_path)
