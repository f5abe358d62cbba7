"""Exported adapters, as peft reads them."""

import json
import sys
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import save_checkpoint
from gptserve_model.importing.modules.models import model_of
from gptserve_model.loading import load_model
from gptserve_model.training.lora.base import Base
from gptserve_model.training.lora.exporting.folder import export_adapter
from gptserve_model.training.lora.merging import merged
from gptserve_model.training.saving.adapter_file import SavedAdapter
from tests.support.families import tiny_family
from tests.support.models import BIASES, LLAMA, logits, random_model
from tests.support.modules import built
from tests.training.lora.adapters import random_adapter, streamed_logits

# peft only warns of a tensor that is missing, and of a setting that it has had to correct.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:peft")
IDS = torch.arange(4, 28)[None]


def exported(model, place, folder, **options):
    """Exports a random adapter, through its file, and gives the merged model's logits."""
    adapter, file = random_adapter(model), folder.with_suffix(".adapter")
    SavedAdapter(model, adapter, Base.of(str(place), model)).save(file)
    export_adapter(SavedAdapter.load(file), folder, **options)
    expected = streamed_logits(merged(model, adapter), IDS)
    assert (expected - logits(model, IDS)).abs().max() > 0.1
    return expected


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_hidden_layers": 1}),
        ("gpt2", {"n_layer": 1}),  # It has Conv1D.
        ("gpt_neox", {"num_hidden_layers": 1}),  # Its queries, keys and values are interleaved by head.
        ("mixtral", {"num_hidden_layers": 1}),  # transformers renames and fuses its experts.
        pytest.param("qwen2_moe", {}, marks=pytest.mark.slow),  # It has a shared expert with a narrow gate.
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),  # Its experts are stored transposed.
    ],
)
def test_peft_gives_the_merged_logits_on_a_hugging_face_model(family, changes, tmp_path, monkeypatch):
    tiny_family(family, **changes).save_pretrained(tmp_path / "base")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        expected = exported(load_model(tmp_path / "base"), tmp_path / "base", tmp_path / "out")
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, expected)
    if family == "gpt2":
        wanted = {"r": 2, "lora_alpha": 3, "target_modules": ["c_attn", "c_fc", "c_proj"], "rank_pattern": {}}
        assert config_of(tmp_path / "out").items() >= wanted.items()


@pytest.mark.parametrize(
    "options", [LLAMA | {"kv_heads": 2}, BIASES | {"head_bias": False}], ids=["llama", "gpt2"]
)
def test_the_base_of_a_model_of_ours_is_exported_with_its_adapter(options, tmp_path):
    model, path = random_model(layers=1, **options), tmp_path / "base.safetensors"
    save_checkpoint(model, path)
    expected = exported(model, path, tmp_path / "out")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "base")
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "out")(IDS).logits, expected)
    assert_close(logits(load_model(tmp_path / "out"), IDS), expected)

    path.unlink()
    with pytest.raises(ModelError, match=r"base\.safetensors, cannot be found.*--base"):
        exported(model, path, tmp_path / "lost")
    exported(model, path, tmp_path / "named", base=str(tmp_path / "out" / "base"))
    assert config_of(tmp_path / "named")["base_model_name_or_path"] == str(tmp_path / "out" / "base")
    assert not (tmp_path / "named" / "base").exists() and not (tmp_path / "lost").exists()


def test_a_checkpoint_that_has_changed_is_not_exported_as_the_base(tmp_path):
    model, path = random_model(layers=1, **LLAMA), tmp_path / "base.safetensors"
    save_checkpoint(replace(model, weights={name: -x for name, x in model.weights.items()}), path)
    with pytest.raises(ModelError, match="has other weights"):
        exported(model, path, tmp_path / "out")


@pytest.mark.parametrize("commit", [None, "a" * 40])
def test_a_base_on_the_hub_is_named_with_the_revision_that_was_trained(commit, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    if commit:
        for name, text in (("refs/v2", commit), (f"snapshots/{commit}/config.json", "{}")):
            (path := tmp_path / "models--someone--model" / name).parent.mkdir(parents=True)
            path.write_text(text)
    exported(random_model(layers=1, **LLAMA), "someone/model@v2", tmp_path / "out")
    config = config_of(tmp_path / "out")
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/model", commit or "v2")


@pytest.mark.parametrize("name", ["classic", "per_head", "multihead", "padded_shift", "stacked_loop"])
def test_peft_gives_the_merged_logits_on_a_module_of_ones_own(name, tmp_path):
    lm = built(name)
    expected = exported(model_of(name, lm, None, GenerationDefaults()), "", tmp_path / "out")
    peft.PeftModel.from_pretrained(lm.module, tmp_path / "out")
    assert_close(getattr(lm.module, "logits", lm.module)(IDS), expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("einsums", "2 or 3 axes, and 'qkv' has 5"),
        ("speedrun", "both 'blocks.0.qkvo' and"),
        ("dilated", "reshapes 'parts.0.weight'"),
        ("indexed_weights", "the order in which 'parts.1' declares"),
    ],
)
def test_what_peft_cannot_express_is_refused(name, cause, tmp_path):
    with pytest.raises(ModelError, match=f"cannot be exported as an adapter: .*{cause}"):
        exported(model_of(name, built(name), None, GenerationDefaults()), "", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_of_ours_that_transformers_lacks_is_refused(tmp_path):
    with pytest.raises(ModelError, match="positions = 'sinusoidal'"):
        exported(random_model(positions="sinusoidal"), "", tmp_path / "out")
