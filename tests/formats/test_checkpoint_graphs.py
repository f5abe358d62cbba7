"""Checkpoint format 2, whose graph is data that anyone may have written."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import model_from, model_metadata, read_safetensors, save_checkpoint
from gptserve_model.graph.operations import DropoutRates, TensorSpec
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support import models
from tests.support.graphs import FEATURES, random_model, random_tokens
from tests.support.models import DATA, logits

# This file is never written again. It has every operation, so a change to how any is spelled shows.
SAVED = DATA / "format-2.safetensors"
WEIGHTS, METADATA = read_safetensors(SAVED)


def load(text, weights=WEIGHTS):
    return model_from("edited", weights, METADATA | {"graph": text})


def edited(*changes):
    graph = json.loads(METADATA["graph"])
    for (*parents, key), value in changes:
        place = graph
        for parent in parents:
            place = place[parent]
        place[key] = value
    return json.dumps(graph)


def test_a_graph_survives_a_round_trip(tmp_path):
    model = random_model(0, set(FEATURES) - {"no_attention"}, tokenizer=Tokenizer.from_characters("abé"))
    graph = replace(model.graph, dropout=DropoutRates(0.1, 0.2, 0.3))
    model = replace(model, architecture=graph, defaults=GenerationDefaults(eos_ids=(3,)))
    save_checkpoint(model, tmp_path / "mine.safetensors")
    loaded = load_model(tmp_path / "mine.safetensors")
    assert (loaded.graph, loaded.defaults) == (graph, model.defaults)
    assert loaded.tokenizer.encode("béa") == model.tokenizer.encode("béa")
    torch.testing.assert_close(loaded.weights, model.weights, rtol=0, atol=0)
    json.loads(model_metadata(model)["graph"], parse_constant=pytest.fail)  # JSON proper has no Infinity.


def test_only_a_model_with_no_config_needs_format_2(tmp_path):
    for version, model in (("1", models.random_model()), ("2", random_model(0))):
        save_checkpoint(model, tmp_path / "mine.safetensors")
        assert read_safetensors(tmp_path / "mine.safetensors")[1]["gptserve_format"] == version


def test_format_2_still_opens():
    model = load_model(SAVED)
    assert model.graph.dropout == DropoutRates(embedding=0.1)
    expected = [-2.03578, -3.98537, -4.86418, -3.89684, 3.21559]
    assert logits(model, torch.tensor([3, 1, 4, 1, 0, 2]))[-1].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("invalid JSON", METADATA["graph"][:-9]),
        ("recursion limit", "[" * 10**5),
        ("invalid JSON", '{"context": ' + "9" * 10**5 + "}"),
        ("vocab_size: field required", "{}"),
        ("nodes.1.lookup.table.shape.0: .* valid int", edited((("nodes", 1, "table", "shape"), ["x"]))),
        ("nodes.1: input tag 'exec'", edited((("nodes", 1, "op"), "exec"))),
        ("nodes.1.lookup.code: un", edited((("nodes", 1, "code"), "print()"))),
        ("node 1 .* not before it", edited((("nodes", 1, "inputs"), [1]))),
        ("'embedding' is .* the model needs", edited((("tensors", "embedding", "shape"), [2**30, 2**30]))),
        ("'other' is missing", edited((("tensors", "other"), {"shape": [2**40]}))),
    ],
    ids=range(10),
)  # fmt: skip
def test_a_damaged_graph_is_refused_by_its_cause(cause, text):
    with pytest.raises(ModelError, match=cause):
        load(text)


@pytest.mark.parametrize("name", ["\x1b[2J\nfake line\u202e", "x" * 10**5], ids=["control", "long"])
def test_a_files_strings_are_only_quoted(name):
    changes = [(("nodes", 1, "op"), name), (("nodes", 1, name), 0), (("nodes", 1, "table", "name"), name)]
    for change in (*changes, (("tensors", name), {"shape": [1]}), (("tensors", name), {"shape": None})):
        with pytest.raises(ModelError) as refusal:
            load(edited(change))
        assert str(refusal.value).isprintable() and len(str(refusal.value)) < 600


@pytest.mark.parametrize(
    ("name", "value"),
    [("distances", math.inf), ("distances", math.nan), ("angles", -math.inf), ("embedding", -math.inf)],
)
def test_only_a_fixed_bias_may_be_minus_infinity(name, value):
    model = load_model(SAVED)
    assert model.weights["distances"].min() == -math.inf
    tensors = model.graph.tensors | {name: TensorSpec(WEIGHTS[name].shape, trainable=False)}
    weights = WEIGHTS | {name: WEIGHTS[name].index_fill(0, torch.tensor(0), value)}
    with pytest.raises(ModelError, match=f"'{name}' holds NaN or infinity"):
        replace(model, architecture=replace(model.graph, tensors=tensors), weights=weights)


def test_a_trainable_bias_must_be_finite():
    with pytest.raises(ModelError, match="'distances' holds NaN or infinity"):
        load(edited((("tensors", "distances", "trainable"), True)))


def places_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in ((*path, key), *places_in(item, (*path, key)))]


PLACES = places_in(json.loads(METADATA["graph"]))
NUMBERS = st.integers(-1, 30) | st.sampled_from(
    [2**power + step for power in (10, 17, 24, 31, 63, 999) for step in (-1, 0)]
)
WORDS = st.sampled_from([*WEIGHTS, "inf", "nan", "add", "where", "linear", "tokens", "rotary"]) | st.text(
    max_size=3
)
VALUES = st.one_of(
    NUMBERS, NUMBERS, WORDS, st.floats(), st.sampled_from([None, True, {}]), st.lists(NUMBERS, max_size=3)
)
# A change may not land inside what an earlier one replaced, so the deepest come first.
CHANGES = st.lists(st.tuples(st.sampled_from(PLACES), VALUES), min_size=1, max_size=2).map(
    lambda changes: sorted(changes, key=lambda change: -len(change[0]))
)


@pytest.mark.parametrize("examples", [200, pytest.param(4000, marks=pytest.mark.slow)])
def test_an_edited_graph_is_refused_or_runs(examples):
    outcomes = set()

    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(CHANGES)
    def attempt(changes):
        try:
            model = load(edited(*changes))
        except ModelError as error:
            assert str(error).isprintable()
            outcomes.add("refused")
        else:
            tokens = random_tokens(model, 2, min(5, model.graph.context))
            assert logits(model, tokens).shape == (*tokens.shape, model.graph.vocab_size)
            outcomes.add("ran")

    attempt()
    assert outcomes == {"refused", "ran"}
