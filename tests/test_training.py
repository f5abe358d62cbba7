"""Training and evaluation."""

import math
import random

import pytest
import torch
from torch.nn import functional as F

import gptserve
from gptserve_model.errors import GptserveError, TextError
from gptserve_model.loading import load_model
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.torch_ops import logits
from gptserve_model.training.data import Corpus
from gptserve_model.training.evaluation import score_text
from gptserve_model.training.loop import train
from gptserve_model.training.settings import ARCHITECTURES, TrainSettings
from tests.models import random_model

WORDS = ["apple", "banana", "cherry", "damson"]
TEXT = "\n".join(random.Random(0).choices(WORDS, k=2000))
SMALL = {"layers": 1, "width": 32, "heads": 2, "context": 16, "device": "cpu"}


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "fruit.txt").write_text(TEXT)
    return tmp_path / "fruit.txt"


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_architecture_learns_and_serves(arch, text_file):
    out = text_file.with_name("fruit.safetensors")
    reports = list(train([text_file], out, TrainSettings(arch=arch, steps=200, **SMALL)))
    best = min(report.validation_loss for report in reports if report.validation_loss)
    assert best < 0.35  # a word carries log 4 over 6.75 characters, which is 0.21
    assert score_text(load_model(out), TEXT[len(TEXT) * 9 // 10 :], "cpu").loss == pytest.approx(
        best, abs=1e-5
    )
    with gptserve.load(out) as model:
        assert set(model.generate("apple\n", temperature=0).text.split()[:-1]) <= set(WORDS)


def test_a_budget_in_minutes_ends_the_run(text_file):
    out = text_file.with_name("fruit.safetensors")
    reports = list(train([text_file], out, TrainSettings(minutes=0.005, **SMALL)))
    assert reports[-1].progress == 1
    assert out.exists()


def test_a_score_counts_every_token_once():
    tokenizer = Tokenizer.from_characters("abé")
    model, text = random_model(tokenizer, context=8), "abéba" * 5
    ids = torch.tensor(tokenizer.encode(text[:-1]))
    windows = [ids[at : at + 9] for at in range(0, len(ids) - 1, 8)]
    total = sum(
        float(F.cross_entropy(logits(model.config, model.weights, w[None, :-1])[0], w[1:], reduction="sum"))
        for w in windows
    )
    score = score_text(model, text[:-1], "cpu")
    assert score.loss == pytest.approx(total / 23, rel=1e-5)
    assert score.bits_per_byte == pytest.approx(total / math.log(2) / 28, rel=1e-5)


def test_a_bom_crlf_and_decomposed_accents_change_nothing(text_file):
    text_file.write_text(TEXT.replace("e", "é"), encoding="utf-8")
    windows = text_file.with_name("windows.txt")
    windows.write_bytes(TEXT.replace("e", "e\u0301").replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(Corpus.read([windows], 16).training, Corpus.read([text_file], 16).training)


def test_a_folders_documents_are_separated_by_eos(text_file):
    (text_file.parent / "more").mkdir()
    (text_file.parent / "more" / "notes.md").write_text(TEXT)
    corpus = Corpus.read([text_file.parent], 16)
    assert torch.nonzero(corpus.training == corpus.eos_id).tolist() == [[len(TEXT)]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too few"),
        (b"short", "too few"),
        ("café".encode("cp1252") * 99, "not UTF-8"),
        (TEXT.encode("utf-16-le"), "UTF-16"),
    ],
    ids=["empty", "short", "cp1252", "utf-16"],
)
def test_unusable_text_is_named_with_its_cause(text_file, content, cause):
    text_file.write_bytes(content)
    with pytest.raises(TextError, match=f"fruit.txt.*{cause}"):
        Corpus.read([text_file], 16)


def test_sizes_that_do_not_fit_name_their_flags():
    with pytest.raises(GptserveError, match="--heads 3"):
        TrainSettings(heads=3).architecture(10)
    with pytest.raises(GptserveError, match="even head size"):
        TrainSettings(heads=4, width=20).architecture(10)
