"""Which matrices are adapted, how they start, and how they are merged."""

from dataclasses import replace

import peft
import pytest
import torch

from gptserve_model.config import GenerationDefaults
from gptserve_model.formats.checkpoint import load_checkpoint, save_checkpoint
from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import View
from gptserve_model.importing.modules.models import model_of
from gptserve_model.training.lora.adapter import new_adapter
from gptserve_model.training.lora.base import model_digest
from gptserve_model.training.lora.merging import merged
from gptserve_model.training.lora.targets import targets_of
from tests.support import graphs, models
from tests.support.modules import built
from tests.training.lora.adapters import random_adapter, streamed_logits


class Unmerged(Interpreter):
    """What an adapter means: its product is added wherever the graph multiplies by one of its views."""

    adapter = None

    def _linear(self, x, matrix, bias):
        result = super()._linear(x, matrix, bias)
        if pair := self.adapter.pairs.get(matrix):
            down, up = self.adapter.weights[pair.down], self.adapter.weights[pair.up]
            result = result + self.adapter.scale * (x.float() @ down.T) @ up.T
        return result


def chain(*matrices, table=None, head=None):
    """A graph that applies views of the [8, 4] tensor "w" in turn."""
    builder = GraphBuilder(context=4)
    builder.declare("w", (8, 4))
    x = builder.add(ops.Lookup((builder.add(ops.Tokens(())),), table or builder.declare("table", (4, 4))))
    for matrix in matrices:
        x = builder.add(ops.Linear((x,), matrix))
    return builder.finish(builder.add(ops.Linear((x,), head or builder.declare("head", (4, 4)))), x)


TOP, BOTTOM = View("w", (4, 4), (4, 1)), View("w", (4, 4), (4, 1), 16)
MIDDLE, TOP_TRANSPOSED = View("w", (4, 4), (4, 1), 8), View("w", (4, 4), (1, 4))
EVEN, ODD = View("w", (4, 4), (8, 1)), View("w", (4, 4), (8, 1), 4)
REPEATED = View("w", (2, 2, 4), (0, 4, 1))


@pytest.mark.parametrize(
    ("matrices", "others", "adapted"),
    [
        pytest.param([TOP, BOTTOM], {}, [TOP, BOTTOM], id="slices"),
        pytest.param([EVEN, ODD], {}, [EVEN, ODD], id="interleaved"),
        pytest.param([TOP, TOP], {}, [TOP], id="shared by layers"),
        pytest.param([TOP, MIDDLE], {}, [], id="overlapping"),
        pytest.param([TOP, TOP_TRANSPOSED, BOTTOM], {}, [BOTTOM], id="also transposed"),
        pytest.param([TOP, BOTTOM], {"table": TOP}, [BOTTOM], id="also the embedding"),
        pytest.param([TOP, BOTTOM], {"head": BOTTOM}, [TOP], id="also the head"),
        pytest.param([REPEATED, BOTTOM], {}, [BOTTOM], id="repeated rows"),
    ],
)
def test_a_matrix_is_adapted_only_if_merging_reaches_nothing_else(matrices, others, adapted):
    targets = targets_of(chain(*matrices, **others))
    assert targets.adapted == adapted
    assert set(targets.entangled) == set(matrices) - set(adapted)


@pytest.mark.parametrize("name", ["where_loop", "dense_gates", "one_after_another"])
def test_experts_are_adapted_and_routers_are_not(name):
    lm = built(name)
    linears = {
        f"{key}.weight" for key, part in lm.module.named_modules() if isinstance(part, torch.nn.Linear)
    }
    found = targets_of(model_of(name, lm, None, GenerationDefaults()).graph).adapted
    assert linears - {view.name for view in found} == {
        "head.weight", "parts.1.router.weight", "parts.3.router.weight",
    }  # fmt: skip


def test_it_starts_as_peft_does_and_follows_the_seed():
    view = View.whole("w", (3, 2000))  # It is narrower than the rank, as a gate may be.
    layer = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(2000, 3)),
        peft.LoraConfig(r=8, lora_alpha=4, target_modules=["0"]),
    ).get_submodule("base_model.model.0")
    first, again, other = (new_adapter([view], 8, 4, seed) for seed in (0, 0, 1))
    down, up = first.weights.values()
    assert first.scale == layer.scaling["default"] and torch.equal(up, layer.lora_B.default.weight)
    shares = torch.linspace(0, 1, 5)
    theirs = layer.lora_A.default.weight.detach()
    torch.testing.assert_close(down.quantile(shares), theirs.quantile(shares), rtol=0, atol=0.002)
    assert down.shape == theirs.shape
    assert [torch.equal(down, next(iter(x.weights.values()))) for x in (again, other)] == [True, False]


@pytest.mark.parametrize(
    "features",
    [["views", "tied_head"], ["views", "experts", "reused_matrix"], ["biased_experts", "head_gate"]],
    ids=" ".join,
)
def test_the_merged_model_computes_what_the_adapter_does(features):
    model = graphs.random_model(0, features)
    adapter, ids = random_adapter(model), graphs.random_tokens(model, 2, 20)
    unmerged = Unmerged(model.graph, model.tensors(), ids)
    unmerged.adapter = adapter
    expected = unmerged.logits()
    torch.testing.assert_close(streamed_logits(merged(model, adapter), ids), expected, rtol=0, atol=1e-4)
    assert (models.logits(model, ids) - expected).abs().max() > 0.01


def test_a_small_change_to_16_bit_weights_is_kept_and_the_rest_stay_as_stored(tmp_path):
    model = models.random_model(**models.LLAMA)
    model = replace(model, weights={name: weight.bfloat16() for name, weight in model.weights.items()})
    before, adapter = model_digest(model), random_adapter(model, alpha=1e-3)
    save_checkpoint(merged(model, adapter), tmp_path / "merged.safetensors")
    found = load_checkpoint(tmp_path / "merged.safetensors").weights
    for view, pair in adapter.pairs.items():
        change = adapter.scale * adapter.weights[pair.up] @ adapter.weights[pair.down]
        assert (found.pop(view.name) - model.weights[view.name] - change).norm() < 0.01 * change.norm()
    torch.testing.assert_close(found, {name: model.weights[name] for name in found}, rtol=0, atol=0)
    assert "embedding.weight" in found and model_digest(model) == before


def test_a_base_is_known_by_its_parameters_exactly_and_by_its_tables_roughly():
    model = graphs.random_model(0, ["rotary"])
    table, parameter = (
        next(name for name, spec in model.graph.tensors.items() if spec.trainable == trainable)
        for trainable in (False, True)
    )

    def is_same(name, factor):
        changed = replace(model, weights=model.weights | {name: model.weights[name] * factor})
        return model_digest(changed) == model_digest(model)

    assert [is_same(table, 1 + 2**-23), is_same(table, 1.01), is_same(parameter, 1 + 2**-23)] == [1, 0, 0]
