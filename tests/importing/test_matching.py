"""Roles and options, found from a reference or from flags."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import save_checkpoint
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model
from tests.importing.checking import assert_same_model, imported, random_ids, save_reference
from tests.importing.homemade import CONTEXT, FromTorchLayers, Homemade, random_options


@pytest.mark.parametrize("seed", range(30))
def test_random_names_layouts_and_options(seed, tmp_path):
    theirs = Homemade(**random_options(seed))
    ours = imported(tmp_path, theirs.state, reference=save_reference(tmp_path, theirs))
    save_checkpoint(ours, tmp_path / "ours.safetensors")
    assert_same_model(load_model(tmp_path / "ours.safetensors"), theirs)
    assert (ours.architecture.context, ours.architecture.tied) == (CONTEXT, theirs.options["tied"])


def test_the_references_length_outranks_a_long_table_of_sinusoids(tmp_path, said):
    theirs = Homemade(positions="buffer")
    saved = {name: t for name, t in theirs.state.items() if t.shape[-2:] != (CONTEXT, CONTEXT)}  # No masks.
    saved["encoding.pe"] = saved["encoding.pe"].repeat(100, 1, 1)
    assert imported(tmp_path, saved, reference=save_reference(tmp_path, theirs)).graph.context == CONTEXT
    assert "the reference's length" in said.text


@pytest.mark.parametrize("seed", range(100, 108))
def test_safetensors_which_keeps_no_order(seed, tmp_path):
    theirs = Homemade(**random_options(seed))
    save_file({name: t.clone().contiguous() for name, t in theirs.state.items()}, tmp_path / "m.safetensors")
    settings = ImportSettings(reference=save_reference(tmp_path, theirs), tokenizer="none")
    assert_same_model(load_model(tmp_path / "m.safetensors", settings), theirs)


@pytest.mark.parametrize("rename", [r"block\1.", r"gpt2.h.\1.", r"layer_\1_"])
def test_layer_numbers_in_any_place(rename, tmp_path):
    theirs = Homemade(qkv="per head")
    state = {re.sub(r"^h\.(\d)\.", rename, name): tensor for name, tensor in theirs.state.items()}
    assert_same_model(imported(tmp_path, state, reference=save_reference(tmp_path, theirs)), theirs)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "layer_norm_eps": 1e-3}])
def test_torchs_own_layers(options, tmp_path):
    theirs = FromTorchLayers(batch_first=True, **options)
    assert_same_model(
        imported(tmp_path, theirs.state_dict(), reference=save_reference(tmp_path, theirs)), theirs
    )


@pytest.mark.parametrize(
    ("batch_first", "fault"),
    [pytest.param(True, "not causal", marks=pytest.mark.slow), (False, "across the rows of a batch")],
)
def test_a_model_that_cannot_generate_is_refused_with_its_fault(batch_first, fault, tmp_path):
    theirs = FromTorchLayers(causal=False, batch_first=batch_first)
    with pytest.raises(ModelError, match=fault):
        imported(tmp_path, theirs.state_dict(), reference=save_reference(tmp_path, theirs))


def test_a_near_miss_is_refused_until_its_flag_is_given(tmp_path):
    theirs = Homemade(eps=3e-4)
    reference = save_reference(tmp_path, theirs)
    with pytest.raises(ModelError, match=r"closest is off by .* --heads 3 "):
        imported(tmp_path, theirs.state, reference=reference)
    assert_same_model(imported(tmp_path, theirs.state, reference=reference, norm_eps=3e-4), theirs)


def test_a_wrong_flag_or_stored_value_does_not_get_past_the_reference(tmp_path):
    theirs = Homemade()
    reference = save_reference(tmp_path, theirs)
    with pytest.raises(ModelError, match="no architecture"):
        imported(tmp_path, theirs.state, reference=reference, activation="gelu_tanh")
    assert (
        imported(tmp_path, {"model": theirs.state, "n_head": 6}, reference=reference).architecture.heads == 3
    )


def test_the_tolerance_follows_the_references_precision(tmp_path):
    theirs = Homemade(activation="relu")
    ours = imported(tmp_path, theirs.state, reference=save_reference(tmp_path, theirs, dtype=torch.float16))
    assert (ours.architecture.heads, ours.architecture.activation) == (3, "relu")


def test_a_reference_that_cannot_show_the_heads_is_not_enough(tmp_path):
    theirs = Homemade(positions="none")
    with pytest.raises(ModelError, match="does not show --heads"):
        imported(tmp_path, theirs.state, reference=save_reference(tmp_path, theirs, random_ids(0) * 0))


def test_a_misshapen_reference_is_named(tmp_path):
    theirs = Homemade()
    reference = save_reference(tmp_path, lambda ids: theirs(ids)[:, -1].clone())
    with pytest.raises(ModelError, match=r"must be \[B, T\] and \[B, T, 53\]"):
        imported(tmp_path, theirs.state, reference=reference)
    save_file({"x": load_file(reference)["logits"].clone()}, tmp_path / "other.safetensors")
    with pytest.raises(ModelError, match="named input_ids and logits"):
        imported(tmp_path, theirs.state, reference=tmp_path / "other.safetensors")


@pytest.mark.parametrize(
    "extra", [{"temperature": torch.tensor([0.8371])}, {f"h.{n}.gate": torch.ones(7) for n in (0, 1)}]
)
def test_a_tensor_without_a_role_is_named(extra, tmp_path):
    with pytest.raises(ModelError, match=f"no place .* {next(iter(extra))}"):
        imported(tmp_path, Homemade().state | extra)


def test_without_evidence_it_asks_and_the_flags_can_be_pasted(tmp_path):
    theirs = Homemade()
    with pytest.raises(ModelError, match="--heads: 1, 2, 3, 4, 6") as refusal:
        imported(tmp_path, theirs.state)
    line = str(refusal.value).splitlines()[1].replace("NAME", "gelu").replace("N", "3")
    flags = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", line)}
    assert_same_model(imported(tmp_path, theirs.state, **flags), theirs)
    for missing in flags:
        with pytest.raises(ModelError, match=missing.replace("_", "-")):
            imported(tmp_path, theirs.state, **{name: v for name, v in flags.items() if name != missing})


def test_stored_and_visible_facts_are_not_asked_for(tmp_path):
    saved = {"net": Homemade(qkv="split").state, "config": {"num_heads": 3, "activation": "ReLU"}}
    with pytest.raises(ModelError) as refusal:
        imported(tmp_path, saved)
    assert "--norm-eps" in str(refusal.value)
    assert not re.search("--heads|--activation|--qkv|--context|--transposed", str(refusal.value))


def test_flags_that_contradict_the_tensors(tmp_path):
    with pytest.raises(ModelError, match="--heads 5 does not fit"):
        imported(tmp_path, Homemade().state, heads=5)
    with pytest.raises(ModelError, match="--positions does not apply"):
        imported(tmp_path, Homemade().state, positions="rotary")
    with pytest.raises(ModelError, match="positions for 24 tokens"):
        imported(tmp_path, Homemade().state, context=25)
    with pytest.raises(ModelError, match="--heads is only for a checkpoint file that other code saved"):
        load_model(None, ImportSettings(heads=2))
