"""From a file of conversations to a model that answers in their manner and stops."""

import json
import os
import subprocess
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gptserve
from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import load_checkpoint
from gptserve_model.training import chat_runs
from tests.support.chats import PLAIN, tokenizer_of
from tests.support.running import GPTSERVE, serving
from tests.training.conversations.talks import sums, talk, turns, write
from tests.training.fruit import run, train_in_two_processes

pytestmark = pytest.mark.usefixtures("brief_reports")
TINY = {"layers": 1, "width": 32, "heads": 2, "batch": 4, "device": "cpu"}
EXAMPLE = Path(__file__).parents[3] / "examples" / "talks.jsonl"
OPENING, CLOSING = "Ahoy, shipmate! ", " Now back to my pots."


@pytest.mark.parametrize("tokenizer", ["char", "bpe", "tokenizer.json"])
def test_a_new_model_learns_to_answer_and_to_stop(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    Path("tokenizer.json").write_text(tokenizer_of(PLAIN).definition, encoding="utf-8")
    path = write(tmp_path / "a.jsonl", [talk(f"Ready, {number}?", "Aye, sir.") for number in range(10, 40)])
    out, _, _ = run(path, shape=TINY, steps=40, tokenizer=tokenizer)
    with serving(load_checkpoint(out)) as client:
        body = {"messages": turns("Ready, 41?"), "temperature": 0, "max_tokens": 30}
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Aye, sir.", "stop")


def test_a_resumed_run_keeps_its_template_and_its_date(tmp_path, monkeypatch):
    def on_day(day):
        monkeypatch.setattr(chat_runs, "date", SimpleNamespace(today=lambda: date(2030, 1, day)))

    path, template = write(tmp_path / "a.jsonl", sums(12)), tmp_path / "dated.jinja"
    source = "{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.content }}|{% endfor %}"
    template.write_text(source)
    options = {"shape": TINY, "steps": 4}
    on_day(1)
    unbroken, _, _ = run(path, "unbroken", chat_template=template, **options)
    run(path, stop_after=2, chat_template=template, **options)
    on_day(2)
    later, _, _ = run(path, "later", chat_template=template, **options)
    template.write_text("Today: " + source)
    with pytest.raises(GptserveError, match="--chat-template held another template"):
        run(path, resume=True, chat_template=template, **options)
    resumed, _, _ = run(path, resume=True, **options)

    unbroken, resumed, later = map(load_checkpoint, (unbroken, resumed, later))
    assert resumed.defaults.chat_template == source
    assert all(torch.equal(weight, resumed.weights[name]) for name, weight in unbroken.weights.items())
    assert not all(torch.equal(weight, later.weights[name]) for name, weight in unbroken.weights.items())


def test_a_run_on_text_resumes_as_text_and_one_on_conversations_as_conversations(tmp_path):
    path = write(
        tmp_path / "a.jsonl", [record | {"text": f"Text {at}. " * 9} for at, record in enumerate(sums(12))]
    )
    for name, options in (("text", {}), ("chat", {"read_as": "conversations"})):
        run(path, name, stop_after=2, shape=TINY, steps=3, **options)
        out, result, _ = run(path, name, resume=True, shape=TINY, steps=3)
        assert result.step == 3
        assert bool(load_checkpoint(out).defaults.chat_template) == bool(options)


@pytest.mark.skipif(os.name != "posix", reason="runs torchrun")
@pytest.mark.slow
def test_two_processes_with_unequal_passes_take_the_same_steps_as_one(tmp_path):
    """Of three conversations, the first process has one pass, and the second has two."""
    records = [talk(f"Say {count}.", "Aye. " * count, "Again?", "No.") for count in range(1, 13)]
    path = write(tmp_path / "a.jsonl", records)
    options = TINY | {"batch": 3, "accumulate": 2, "steps": 8, "precision": "float32", "tokenizer": "bpe"}
    two = train_in_two_processes(path, options)
    one, _, _ = run(path, "one", shape=options)
    torch.testing.assert_close(load_checkpoint(two).weights, load_checkpoint(one).weights, rtol=0, atol=1e-3)


def test_the_tokens_that_are_reported_are_those_of_each_steps_conversations(tmp_path):
    path = write(tmp_path / "a.jsonl", [talk(f"Ready, {n}?", "Aye. " * n) for n in range(1, 8)])
    held_out = write(tmp_path / "held.jsonl", sums(1))
    _, _, reports = run(path, shape=TINY, steps=14, batch=1, validation_file=[held_out])
    steps = np.diff([0, *(report.tokens for report in reports)]).reshape(2, 7)
    assert steps[0].tolist() != steps[1].tolist()
    assert np.diff(np.sort(steps)).tolist() == [[len("Aye. ")] * 6] * 2


def test_the_example_has_one_manner_and_no_question_twice():
    talks = [json.loads(line)["messages"] for line in EXAMPLE.read_text(encoding="utf-8").splitlines()]
    assert len({messages[0]["content"] for messages in talks}) == len(talks) == 200
    answers = [message["content"] for messages in talks for message in messages[1::2]]
    assert all(answer.startswith(OPENING) and answer.endswith(CLOSING) for answer in answers)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("threads", [2])
def test_a_real_model_takes_on_the_manner_of_the_example(tmp_path):
    out, base = tmp_path / "mine.safetensors", "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = ["train", EXAMPLE, "--init", base, "--lora", "16", "--out", out, "--steps", "40"]
    subprocess.run([*GPTSERVE, *command], check=True, timeout=900)
    questions = [
        "What is the capital of Italy?",
        "How do I make toast?",
        "Why do birds sing?",
        "I feel tired today.",
        "What is a keyboard for?",
    ]
    assert not any(question in EXAMPLE.read_text(encoding="utf-8") for question in questions)
    with gptserve.load(out) as model:
        replies = [model.chat(turns(question), temperature=0, max_tokens=100) for question in questions]
    # So small a model may fall into a loop on one question.
    in_manner = [
        reply.finish_reason == "stop" and reply.text.startswith(OPENING) and reply.text.endswith(CLOSING)
        for reply in replies
    ]
    assert sum(in_manner) >= len(questions) - 1, replies
    assert len({reply.text for reply in replies}) == len(questions)
