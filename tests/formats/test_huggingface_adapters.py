"""A merged adapter gives the logits that peft gives with the adapter attached."""

import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gptserve_model.errors import ModelError
from gptserve_model.loading import load_model
from tests.support.folders import assert_same_logits, byte_tokenizer, edit_json, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LINEAR = {"r": 4, "target_modules": "all-linear"}


def tune(base, out, config=None, rows=None):
    """Saves an adapter whose every trainable weight has moved, and returns it on its base."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows)
    model = peft.get_peft_model(model, config or peft.LoraConfig(**LINEAR))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(out, save_embedding_layers=bool(rows))
    return model.eval()


@pytest.fixture
def base(tmp_path):
    save_tiny("qwen2", tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "adapter"


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**LINEAR, task_type="CAUSAL_LM", bias="all"),
    "dora": lambda: peft.LoraConfig(**LINEAR, use_dora=True, use_rslora=True),
    "pissa": lambda: peft.LoraConfig(**LINEAR, init_lora_weights="pissa"),
    "tied embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"]),
    "tied head": lambda: peft.LoraConfig(target_modules=["lm_head"]),
    "whole modules": lambda: peft.LoraConfig(**LINEAR, modules_to_save=["lm_head", "norm"]),
    "some tokens": lambda: peft.LoraConfig(**LINEAR, trainable_token_indices=[200, 279]),
    "ia3": lambda: peft.IA3Config(),
    "loha": lambda: peft.LoHaConfig(**LINEAR),
    "lokr": lambda: peft.LoKrConfig(**LINEAR),
    "adalora": lambda: peft.AdaLoraConfig(total_step=9, target_modules=["q_proj"]),
    "oft": lambda: peft.OFTConfig(oft_block_size=8, target_modules=["q_proj"]),
    "vera": lambda: peft.VeraConfig(**LINEAR),
    "norms": lambda: peft.LNTuningConfig(),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_alone_is_merged_into_the_base_that_it_names(kind, base, out):
    assert_same_logits(tune(base, out, ADAPTERS[kind]()), load_model(out))


def test_an_adapter_beside_its_base_gives_what_transformers_gives(tmp_path):
    save_tiny("gpt2", tmp_path)
    tune(tmp_path, tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/moved/since")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), load_model(tmp_path))


def test_a_change_to_a_16_bit_base_is_not_rounded_away(base, out):
    transformers.AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    assert_same_logits(tune(base, out), load_model(out))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("whole", [False, True])
def test_an_adapter_brings_its_own_tokens(family, whole, base, out):
    save_tiny(family, base)
    byte_tokenizer().save_pretrained(base)
    saved = ["wte", "embed_tokens", "lm_head"] if whole else None
    theirs = tune(base, out, peft.LoraConfig(**LINEAR, modules_to_save=saved), rows=300)
    assert load_model(out).tokenizer.id_of("<29>") is None
    byte_tokenizer(extra_special_tokens=[f"<{n}>" for n in range(30)]).save_pretrained(out)
    ours = load_model(out)
    assert ours.tokenizer.id_of("<29>") == 289
    assert_same_logits(theirs, ours)


def test_a_new_base_under_an_old_adapter_is_noticed(base, out):
    tune(base, out)
    load_model(out)
    theirs = peft.PeftModel.from_pretrained(save_tiny("qwen2", base, seed=1), out)
    assert_same_logits(theirs, load_model(out))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type = 'PROMPT_TUNING'"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
        ({"r": 10**9}, "rank of 1000000000"),
        ({"r": 5}, "size mismatch"),
        ({"target_modules": ["q_proj"]}, "has no place in its base"),
        ({"base_model_name_or_path": "/content/drive/base"}, "base model .* no folder /content/drive/base"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(change, named, base, out):
    tune(base, out)
    edit_json(out / "adapter_config.json", **change)
    with pytest.raises(ModelError, match=named):
        load_model(out)


@pytest.mark.parametrize(("lost", "named"), [("1.mlp.up_proj.lora_A", "is missing"), ("lm_head", "no rows")])
def test_what_an_adapter_lacks_is_not_made_up(lost, named, base, out):
    save_tiny("llama", base)
    tune(base, out, rows=300)
    file = out / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if lost not in name}, file)
    with pytest.raises(ModelError, match=named):
        load_model(out)


def test_without_peft_the_extra_is_named(base, monkeypatch):
    tune(base, base)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ModelError, match=r"pip install '\.\[peft\]"):
        load_model(base)
