"""`gptserve eval` reads a file as training does."""

import gzip
import json
import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from gptserve_model.errors import GptserveError
from gptserve_model.training.scoring import score_file, score_text
from gptserve_model.training.settings import TrainSettings
from tests.support.chats import PLAIN, tokenizer_of
from tests.support.models import logits, random_model
from tests.training.conversations.talks import talk, write


@pytest.fixture(scope="module")
def model():
    tokenizer = tokenizer_of(PLAIN)
    ends = tuple(tokenizer.encode("<|im_end|>"))
    model = random_model(tokenizer, ends, vocab_size=max(tokenizer.ids) + 1, layers=1, context=200)
    return replace(model, defaults=model.defaults.model_copy(update={"chat_template": PLAIN.template}))


def score(model, path, **options):
    return score_file(model, path, TrainSettings(**options), "cpu")


def test_conversations_are_scored_on_their_answers(model, tmp_path, caplog):
    pairs = [("Ready?", "Aye, sir."), ("And you?", "Not yet.")]
    records = [*(talk(*pair) for pair in pairs), talk("Long " * 200, "Too late.")]
    losses = []
    for question, answer in pairs:
        prompt = model.tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        ids = torch.tensor(prompt + model.tokenizer.encode(f"{answer}<|im_end|>"))
        each = F.cross_entropy(logits(model, ids[None, :-1])[0], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    found = score(model, write(tmp_path / "talks.jsonl", records))
    assert found.loss == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert found.bits_per_byte == pytest.approx(sum(losses) / math.log(2) / 17, rel=1e-5)
    assert "talks.jsonl, line 3" in caplog.text


def test_json_lines_are_scored_on_their_text(model, tmp_path):
    path = tmp_path / "texts.jsonl.gz"
    lines = (json.dumps({"body": text}) for text in ("One text.", "Another one."))
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    expected = score_text(model, "One text.<|im_end|>Another one.", "cpu", context=4)
    assert score(model, path, text_field="body", context=4) == expected


def test_what_cannot_be_scored_is_refused(model, tmp_path):
    path = write(tmp_path / "talks.jsonl", [talk("Ready?", "Aye.")])
    base = replace(model, defaults=model.defaults.model_copy(update={"chat_template": None}))
    with pytest.raises(GptserveError, match="has no chat template"):
        score(base, path)
    with pytest.raises(GptserveError, match="no answer to score"):
        score(model, path, context=4)
    with pytest.raises(GptserveError, match="more than the model's own 200"):
        score(model, path, context=201)
