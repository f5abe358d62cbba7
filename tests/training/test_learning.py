"""What a run learns, keeps and shows."""

import itertools
import json
import math

import pytest
import torch
from torch.nn import functional as F

import gptserve
from gptserve_model.errors import GptserveError
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.new_model import ARCHITECTURES
from gptserve_model.training.optimizer import orthogonalise
from gptserve_model.training.saving.state import State
from gptserve_model.training.scoring import score_text
from gptserve_model.training.validation import Validator
from tests.support.models import logits, random_model
from tests.training.fruit import TEXT, WORDS, run


@pytest.mark.parametrize(
    "options", [*({"arch": a} for a in ARCHITECTURES), {"optimizer": "adamw", "learning_rate": 0.01}], ids=str
)
@pytest.mark.usefixtures("brief_reports")
def test_each_recipe_learns_and_serves(options, text_file):
    out, result, _ = run(text_file, steps=200, split="last", **options)
    assert result.validation_loss < 0.35
    held_out = TEXT[len(TEXT) * 9 // 10 :]
    assert score_text(load_model(out), held_out, "cpu").loss == pytest.approx(
        result.validation_loss, abs=1e-5
    )
    with gptserve.load(out) as model:
        assert set(model.generate("apple\n", temperature=0).text.split()[:-1]) <= set(WORDS)


@pytest.mark.usefixtures("brief_reports")
def test_a_bpe_model_learns_whole_words(text_file):
    out, result, _ = run(text_file, steps=100, tokenizer="bpe", vocab_size=300)
    assert len(load_model(out).tokenizer.encode("banana\ncherry")) == 3
    assert result.validation_loss == pytest.approx(math.log(4) / 2, abs=0.1)


@pytest.mark.usefixtures("brief_reports")
def test_a_few_lines_of_text_train_with_no_options(text_file):
    text_file.write_text("to be or not to be, that is the question\n" * 3)
    assert run(text_file, shape={"device": "cpu"})[1].validation_loss < 2


@pytest.mark.usefixtures("brief_reports")
def test_fine_tuning_starts_from_the_model_and_keeps_its_shape(text_file):
    base, _, _ = run(text_file, "base", steps=200)
    text_file.write_text("apple\ncherry\n" * 900)
    before = score_text(load_model(base), text_file.read_text(), "cpu").loss
    out, result, reports = run(text_file, shape={}, init=str(base), steps=60, learning_rate=3e-3, batch=16)
    assert reports[0].loss == pytest.approx(before, abs=0.1)
    assert result.validation_loss < before - 0.1
    assert load_model(out).architecture == load_model(base).architecture
    with pytest.raises(GptserveError, match="--layers cannot be changed"):
        run(text_file, "other", init=str(base))


@pytest.mark.usefixtures("brief_reports")
def test_accumulation_does_not_change_the_step(text_file):
    options = {"steps": 5, "precision": "float32", "dropout": 0.0, "optimizer": "adamw"}
    whole, split = (run(text_file, f"in{count}", accumulate=count, **options)[2] for count in (1, 3))
    assert [report.loss for report in split] == pytest.approx([report.loss for report in whole], abs=1e-5)


@pytest.mark.usefixtures("brief_reports")
def test_a_budget_in_minutes_ends_the_run(text_file):
    _, result, reports = run(text_file, minutes=0.01, clock=itertools.count(0, 1 / 32).__next__)
    assert reports[-2].seconds < 0.6 <= reports[-1].seconds == result.seconds


@pytest.mark.usefixtures("brief_reports")
@pytest.mark.parametrize(
    ("options", "layers", "width"),
    [({"minutes": 0.2}, 2, 96), ({"minutes": 0.25}, 4, 128), ({"minutes": 0.2, "layers": 3}, 3, 96)],
)
def test_a_budget_of_seconds_gets_a_smaller_model(text_file, options, layers, width):
    config = load_model(run(text_file, shape={"device": "cpu"}, steps=1, **options)[0]).architecture
    assert (config.layers, config.width) == (layers, width)


@pytest.mark.usefixtures("brief_reports")
def test_slow_evaluations_do_not_use_up_a_budget_in_minutes(text_file, monkeypatch):
    ticks = itertools.count(0, 1 / 16)

    def slow_loss(*_):
        for _ in range(8):
            next(ticks)
        return 1.0

    monkeypatch.setattr(Validator, "loss", slow_loss)
    reports = run(text_file, minutes=0.05, batch=160, clock=ticks.__next__)[2]
    assert sum(report.validation_loss is not None for report in reports[:-1]) == 1


@pytest.mark.usefixtures("brief_reports")
def test_the_best_model_is_kept_and_not_the_last(text_file, monkeypatch):
    losses = iter([5, 4, 3, 2, 3, 4, 2.5, 6, 7, 8])
    monkeypatch.setattr(Validator, "loss", lambda *_: next(losses))
    out, _, reports = run(text_file, steps=20)
    assert [report.step for report in reports if report.saved] == [2, 4, 6, 8]
    losses = iter([5, 4, 3, 2])
    at_step_8 = State.load(run(text_file, "other", steps=20, stop_after=8)[0].with_suffix(".resume")).model
    torch.testing.assert_close(load_model(out).weights, at_step_8.weights, rtol=0, atol=0)


def test_a_run_leaves_a_log_samples_and_a_picture(text_file):
    out, _, _ = run(text_file, steps=30)
    lines = [json.loads(line) for line in out.with_suffix(".log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert [len(line["sample"]) > 16 for line in lines if "validation_loss" in line] == [True] * 10
    assert out.with_suffix(".loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16)])
def test_muons_update_has_the_gradients_directions_at_even_size(shape):
    gradients = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(gradients, full_matrices=False)
    sizes = left.mT @ orthogonalise(gradients) @ right.mT
    diagonal = sizes.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.6 and diagonal.max() < 1.3
    assert (sizes - torch.diag_embed(diagonal)).abs().max() < 1e-3


def test_a_score_counts_every_token_once():
    tokenizer, text = Tokenizer.from_characters("abé"), ("abéba" * 5)[:-1]
    model, ids = random_model(tokenizer, context=8), torch.tensor(tokenizer.encode(text))
    total = sum(
        float(F.cross_entropy(logits(model, w[None, :-1])[0], w[1:], reduction="sum"))
        for w in (ids[at : at + 9] for at in range(0, len(ids) - 1, 8))
    )
    score = score_text(model, text, "cpu")
    assert score.loss == pytest.approx(total / 23, rel=1e-5)
    assert score.bits_per_byte == pytest.approx(total / math.log(2) / 28, rel=1e-5)


@pytest.mark.parametrize(("sizes", "words"), [({"heads": 3}, "--heads 3"), ({"width": 10}, "even head size")])
def test_sizes_that_do_not_fit_name_their_flags(sizes, words, text_file):
    with pytest.raises(GptserveError, match=words):
        run(text_file, **sizes)
