"""The loss of a batch and its gradients, against the plain interpreter on one example at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import DropoutRates
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training import sampling
from gptserve_model.training.data.examples import Example
from gptserve_model.training.data.packing import pack
from gptserve_model.training.initialization import initial_weights
from gptserve_model.training.lora.adapter import new_adapter
from gptserve_model.training.lora.merging import merged
from gptserve_model.training.lora.targets import targets_of
from gptserve_model.training.new_model import ARCHITECTURES
from gptserve_model.training.passes import cross_entropy, interpreter, products
from gptserve_model.training.passes import loss as losses
from gptserve_model.training.passes.gate import find_gates
from gptserve_model.training.passes.loss import Loss
from gptserve_model.weights import weight_shapes, with_derived
from tests.support.graphs import SEEDS, random_model, random_tokens

NO_DROPOUT = DropoutRates()


def examples_for(model):
    """Among them are shared starts, one that another contains, a duplicate, and a tail with no loss."""
    a, b, c = random_tokens(model, 3, 30).numpy()
    sequences = [a, np.concatenate([a[:7], b[:9]]), a[:12], c[:2], np.concatenate([a[:3], c]), b[:5], b[:5]]
    chance = np.random.default_rng(0)
    masks = [(chance.random(len(ids)) < 0.6) | (np.arange(len(ids)) == 1) for ids in sequences]
    return [
        Example(ids, mask & (np.arange(len(ids)) > 0)) for ids, mask in zip(sequences, masks, strict=True)
    ]


def plain_loss(graph, weights, examples, runner=Interpreter):
    total = 0
    for example in examples:
        ids, mask = torch.from_numpy(example.ids), torch.from_numpy(example.has_loss[1:])
        logits = runner(graph, weights, ids[:-1]).logits()
        total += F.cross_entropy(logits[mask], ids[1:][mask], reduction="sum")
    return total


def trainable(model):
    return {name: x.float().clone().requires_grad_() for name, x in model.weights.items()}


def assert_same_gradients(ours, theirs, weights, tolerance=2e-4):
    torch.testing.assert_close(ours, theirs.float(), rtol=tolerance / 10, atol=0)
    found, expected = (
        torch.autograd.grad(loss, list(weights.values()), materialize_grads=True) for loss in (ours, theirs)
    )
    largest = max(gradient.abs().max() for gradient in expected)
    for name, a, b in zip(weights, found, expected, strict=True):
        assert (a - b).abs().max() <= tolerance * (b.abs().max() + largest / 100), name


def with_adapter(model):
    adapter = new_adapter(targets_of(model.graph).adapted, 4, 8, 0)
    generator = torch.Generator().manual_seed(1)
    weights = {name: torch.randn(x.shape, generator=generator) / 20 for name, x in adapter.weights.items()}
    return replace(adapter, weights={name: x.requires_grad_() for name, x in weights.items()})


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 64 * 11)
    monkeypatch.setattr(cross_entropy, "CACHED_LOGITS", 64 * 4)
    monkeypatch.setattr(products, "BAND_ELEMENTS", 500)


@pytest.mark.parametrize("seed", SEEDS)
def test_packed_examples_learn_what_each_would_alone(seed):
    model = random_model(seed)
    weights, examples = trainable(model), examples_for(model)
    ours = Loss(model.graph, weights)(pack(examples, 4 + seed), NO_DROPOUT, recompute=seed % 2 == 1)
    assert_same_gradients(ours, plain_loss(model.graph, weights, examples), weights)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_windows_learn_what_each_would_alone(seed):
    model = random_model(seed)
    weights, windows = trainable(model), random_tokens(model, 3, 20)
    examples = [Example(ids.numpy(), np.arange(20) > 0) for ids in windows]
    ours = Loss(model.graph, weights)(windows, NO_DROPOUT, recompute=seed % 2 == 0)
    assert_same_gradients(ours, plain_loss(model.graph, weights, examples), weights)


def test_what_examples_begin_with_is_computed_once_and_what_follows_the_last_loss_not_at_all():
    first = Example(np.array([1, 2, 3, 4, 5, 6]), np.array([0, 0, 0, 1, 1, 0], bool))
    second = Example(np.array([1, 2, 7, 8]), np.array([0, 0, 0, 1], bool))
    packed = pack([second, first], 8)
    assert (packed.tokens.tolist(), packed.positions.tolist()) == ([1, 2, 3, 4, 7], [0, 1, 2, 3, 2])
    assert (packed.predicting.tolist(), packed.targets.tolist()) == ([2, 3, 4], [4, 5, 8])


def test_recomputing_drops_the_same_values_again():
    model = random_model(1, ["rotary", "gqa", "lag", "capped_logits"], layers=3)
    weights, packed = trainable(model), pack(examples_for(model), 16)
    found = []
    for recompute in (False, True):
        torch.manual_seed(0)
        loss = Loss(model.graph, weights)(packed, DropoutRates(0.1, 0.1, 0.1), recompute)
        found.append(torch.autograd.grad(loss, list(weights.values()), materialize_grads=True))
    torch.testing.assert_close(*found)


def test_scores_over_many_keys_in_16_bits_are_not_kept_and_give_the_same_gradients(monkeypatch):
    model = random_model(2, ["rotary", "gqa"])
    weights, packed = trainable(model), pack(examples_for(model), 16)

    def kept_and_gradients():
        kept = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
        torch.manual_seed(0)
        with torch.autocast("cpu"), hooks:
            loss = Loss(model.graph, weights)(packed, DropoutRates(0.1, 0.1, 0.1))
        return sum(kept), torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)

    with_scores, expected = kept_and_gradients()
    monkeypatch.setattr(interpreter, "PLAIN_ATTENTION_TOKENS", 0)
    without_scores, found = kept_and_gradients()
    assert without_scores < with_scores
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 2e-4), (True, 0.15)])
def test_a_base_in_16_bits_gives_its_adapter_the_gradients_of_one_in_float32(mixed, tolerance):
    model = random_model(2, ["rotary", "gqa", "views", "tied_head", "qk_norm"])
    stored = {name: x.bfloat16() for name, x in model.weights.items()}
    adapter, examples = with_adapter(model), examples_for(model)
    with torch.autocast("cpu", enabled=mixed):
        ours = Loss(model.graph, stored, adapter)(pack(examples, 16), NO_DROPOUT)

    class Merged(Interpreter):
        def _matrix(self, view):
            matrix, pair = super()._matrix(view), adapter.pairs.get(view)
            return matrix + 2 * adapter.weights[pair.up] @ adapter.weights[pair.down] if pair else matrix

    widened = {name: x.float() for name, x in stored.items()}
    assert_same_gradients(
        ours, plain_loss(model.graph, widened, examples, Merged), adapter.weights, tolerance
    )


@pytest.mark.parametrize("features", [[], ["capped_logits"]])
def test_the_logits_of_a_whole_batch_are_never_held(features):
    model, shapes = random_model(0, features, vocab_size=101), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            shapes.append(getattr(result, "shape", ()))
            return result

    with Watcher():
        Loss(model.graph, trainable(model))(random_tokens(model, 8, 31), NO_DROPOUT).backward()
    rows = {shape[0] for shape in shapes if len(shape) == 2 and shape[1] == 101} - {
        model.graph.widths[model.graph.hidden]
    }
    assert rows and max(rows) <= 64 * 11 // 101


def test_the_unlikely_tokens_of_a_large_vocabulary_all_count():
    # Beside the first token's probability, each other one is too small to change a sum in float32.
    matrix = torch.full((200_000, 1), -17.0).index_fill_(0, torch.tensor(0), 0.0)
    x, targets = torch.ones(1, 1), torch.tensor([0])
    ours = cross_entropy.LinearCrossEntropy.apply(x, matrix, None, targets, 1, False)
    exact = F.cross_entropy(x.double() @ matrix.double().T, targets)
    assert ours.item() == pytest.approx(exact.item(), abs=5e-6)


def test_a_sample_is_what_the_merged_model_writes_with_no_cache(monkeypatch):
    monkeypatch.setattr(sampling, "TEMPERATURE", 1e-6)
    tokenizer = Tokenizer.from_characters("abcdefghijklmnopqrstuvwxyz")
    model = random_model(3, ["rotary", "window", "lag", "token_lag"], tokenizer=tokenizer, context=24)
    adapter, ids = with_adapter(model), tokenizer.encode("abc")
    sample = sampling.sample_text(model, adapter, ids, 40, False)
    whole = merged(model, adapter)
    weights = {name: read() for name, read in whole.readers(whole.tensors()).items()}
    first = 0
    for _ in range(40):
        first = len(ids) - 12 if len(ids) - first > 24 else first
        ids.append(int(Interpreter(model.graph, weights, torch.tensor(ids[first:])).logits()[-1].argmax()))
    assert sample == b"".join(map(tokenizer.piece, ids)).decode(errors="replace")


def small_llama(**changes):
    sizes = {"vocab_size": 64, "context": 40, "width": 64, "layers": 2, "heads": 4, "kv_heads": 2}
    return ModelConfig(**sizes, head_size=16, mlp_width=48, **ARCHITECTURES["llama"] | changes)


@pytest.mark.parametrize("recompute", [False, True])
def test_fused_gates_learn_what_their_parts_would(recompute):
    config, generator = small_llama(), torch.Generator().manual_seed(0)
    drawn = {
        name: torch.randn(shape, generator=generator) / 4 for name, shape in weight_shapes(config).items()
    }
    model = Model("llama", config, drawn, None, GenerationDefaults())
    weights, examples = trainable(model), examples_for(model)
    tensors = with_derived(config, weights)
    assert len(find_gates(model.graph)) == 2
    ours = Loss(model.graph, tensors)(pack(examples, 16), NO_DROPOUT, recompute)
    assert_same_gradients(ours, plain_loss(model.graph, tensors, examples), weights)


def test_a_new_models_heads_each_look_at_one_of_the_last_tokens():
    config, peaks = small_llama(), []
    model = Model("new", config, initial_weights(config, 0), None, GenerationDefaults())

    class Watcher(Interpreter):
        def attend(self, index, layer, q, k, v):
            peaks.append((39 - layer.weights(q, k)[:, :, -1].mean(0).argmax(-1)).tolist())
            return layer.attend(q, k, v)

    Watcher(model.graph, model.tensors(), random_tokens(model, 64, 40)).logits()
    assert peaks == [[1, 2, 3, 4]] * 2
