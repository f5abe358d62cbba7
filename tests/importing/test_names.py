"""Tensors that are not weights, and names that say little."""

import re

import pytest
import torch

from gptserve_model.errors import ModelError
from tests.importing.checking import assert_same_model, imported, save_reference
from tests.importing.homemade import CONTEXT, Homemade

FLAGS = {
    "heads": 3, "activation": "gelu", "attention_scale": "head", "embedding_scale": 1, "norm": "layernorm",
    "norm_placement": "pre", "norm_eps": 1e-5,
}  # fmt: skip
NOT_WEIGHTS = {
    "steps": torch.tensor(1200),
    "tokens_seen": torch.tensor([3e9]),
    "pos_index": torch.arange(CONTEXT)[None],
    "positions": torch.arange(48.0),
    **{f"h.{layer}.attn.scale": torch.tensor(12**-0.5) for layer in (0, 1)},
    **{f"h.{layer}.attn.k_cache": torch.zeros(1, CONTEXT, 48) for layer in (0, 1)},
}


def renamed(theirs, *rules):
    state = {name: tensor for name, tensor in theirs.state.items() if "mask" not in name}
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def test_indices_counters_and_constants_are_skipped(tmp_path, said):
    theirs = Homemade(qkv="split")
    assert_same_model(imported(tmp_path, theirs.state | NOT_WEIGHTS, **FLAGS), theirs)
    assert "h.0.attn.scale" in said.text.partition("Unproven: ")[2]


def test_a_learned_scalar_is_skipped_only_if_logits_show_that_it_is_idle(tmp_path):
    theirs = Homemade(qkv="split")
    state = theirs.state | {"temperature": torch.tensor(0.8371)}
    with pytest.raises(ModelError, match=r"no place .* temperature.* give --source"):
        imported(tmp_path, state, **FLAGS)
    assert_same_model(imported(tmp_path, state, reference=save_reference(tmp_path, theirs)), theirs)


def test_a_mask_with_a_window_is_not_skipped(tmp_path):
    band = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).tril().triu(-5)
    with pytest.raises(ModelError, match=r"no place .* allowed"):
        imported(tmp_path, Homemade(qkv="split").state | {"allowed": band}, **FLAGS)


def test_words_that_run_together_need_no_logits(tmp_path):
    theirs = Homemade(qkv="split", mlp="gated")
    rules = [(r"attn\.(.)_proj", r"selfattn\1proj"), (r"mlp\.(\w+)_proj", r"mlp\1"), ("wpe", "posembed")]
    assert_same_model(imported(tmp_path, renamed(theirs, *rules), **FLAGS), theirs)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    "places",
    [
        {"ln_1": "0.norm", "attn": "0.fn", "ln_2": "1.norm", "mlp": "1.fn"},
        {"ln_1": "0", "attn": "1", "ln_2": "2", "mlp": "3"},
    ],
)
def test_one_list_that_holds_attention_and_mlp_in_turn(places, layers, tmp_path):
    theirs, period = Homemade(qkv="split", layers=layers), int(places["mlp"][0]) + 1

    def place(found):
        return f"layers.{int(found[1]) * period + int(places[found[2]][0])}{places[found[2]][1:]}"

    state = renamed(theirs, (r"h\.(\d)\.(\w+)", place))
    assert_same_model(imported(tmp_path, state, reference=save_reference(tmp_path, theirs)), theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"qkv": "split", "bias": True},
        {"qkv": "split", "mlp": "gated", "grouped": True},
        {"qkv": "fused", "mlp": "numbered gate"},
    ],
)
def test_matrices_that_are_only_numbered_are_placed_by_matching(options, tmp_path):
    theirs = Homemade(**options)
    modules = dict.fromkeys(re.findall(r"(?:attn|mlp)\.\w+(?=\.weight)", " ".join(theirs.state)))
    numbers = {module: f"l{number + 1}" for number, module in enumerate(reversed(modules))}
    state = renamed(theirs, (r"(attn|mlp)\.\w+", lambda found: numbers[found[0]]))
    state = dict(sorted(state.items()))
    assert_same_model(imported(tmp_path, state, reference=save_reference(tmp_path, theirs)), theirs)
