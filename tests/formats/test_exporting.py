"""Exported folders, as transformers reads them."""

from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

from gptserve.cli import export
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.exporting import export_folder
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.families import tiny_family
from tests.support.folders import byte_tokenizer, edit_json, save_tiny, tiny_model
from tests.support.models import BIASES, LLAMA, logits, random_model
from tests.training.fruit import TEXT, run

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
    ids = torch.arange(60)[None]
    torch.testing.assert_close(logits(load_model("."), ids), logits(load_model(), ids), rtol=0, atol=1e-4)
    with pytest.raises(ModelError, match=r"here.* exists and is not an empty folder.*a new folder"):
        export.run("shakespeare", Path(out))


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ModelError, match="not an empty folder"):
        export_folder(random_model(), tmp_path)


def test_a_fine_tuned_folder_is_written_as_its_own_class(tmp_path):
    base, text = tmp_path / "base", tmp_path / "fruit.txt"
    before = tiny_family("mixtral", vocab_size=260).bfloat16()
    before.save_pretrained(base)
    byte_tokenizer(chat_template="hello", pad_token="th", padding_side="left").save_pretrained(base)
    edit_json(base / "generation_config.json", do_sample=True, top_p=0.9)
    text.write_text(TEXT)
    tuned, _, _ = run(text, shape={"init": str(base), "context": 16, "batch": 4, "device": "cpu"}, steps=3)
    export.run(str(tuned), tmp_path / "out")

    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = torch.tensor([tokenizer.encode("the apple")])
    assert not any(loading.values())
    assert (type(theirs), theirs.generation_config.top_p) == (type(before), 0.9)
    assert (tokenizer.chat_template, tokenizer.pad_token, tokenizer.padding_side) == ("hello", "th", "left")
    assert ids[0].tolist() == byte_tokenizer(pad_token="th").encode("the apple")
    assert (theirs(ids).logits - logits(load_model(tuned), ids)).abs().max() < 1e-4
    assert (theirs(ids).logits - before.float()(ids).logits).abs().max() > 1e-2


def test_what_text_does_not_use_is_exported_as_it_came(tmp_path):
    theirs = tiny_family("gemma3").bfloat16()
    theirs.save_pretrained(tmp_path / "base")
    export_folder(load_model(tmp_path / "base"), tmp_path / "out")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert any("vision" in name for name in again.state_dict())
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_unties_the_head_is_exported_untied(tmp_path):
    save_tiny("qwen2", tmp_path)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    theirs = peft.get_peft_model(tiny_model("qwen2"), config)
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    export_folder(load_model(tmp_path), tmp_path / "out")
    again, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(9)[None]
    assert not again.config.tie_word_embeddings
    torch.testing.assert_close(again(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)


def test_a_graph_that_no_class_of_transformers_computes_is_not_written(tmp_path):
    save_tiny("llama", tmp_path / "base")
    model = load_model(tmp_path / "base")
    with pytest.raises(ModelError, match="names no class of transformers"):
        export_folder(replace(model, origin=None), tmp_path / "out")
    model.origin.config["hidden_act"] = "relu"
    with pytest.raises(ModelError, match="would compute another model"):
        export_folder(model, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]
