"""`gptserve chat`, through a pipe and on a terminal."""

import io
import os
import sys
from dataclasses import replace

import pytest

import gptserve
from gptserve.cli.chat.history import History
from gptserve.engine.options import GenerationOptions
from gptserve_model.config import GenerationDefaults
from gptserve_model.formats.checkpoint import save_checkpoint
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.chats import QUESTION, QWEN, saying
from tests.support.models import random_model, reciting_model
from tests.support.running import open_engine
from tests.support.terminals import on_a_terminal

TOKENIZER = Tokenizer.from_characters("abcdefghijklmnopqrstuvwxyz :\n")
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"
DEFAULTS = GenerationDefaults(chat_template=TEMPLATE)
MODEL = replace(random_model(TOKENIZER, vocab_size=len(TOKENIZER.ids), context=200), defaults=DEFAULTS)
LETTERS = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz")
OPTIONS = {"max_new_tokens": 12, "temperature": 0, "allowed_token_ids": LETTERS}
FLAGS = ["--max-new-tokens", 12, "--temperature", 0, *(f"--allowed-token-ids={id_}" for id_ in LETTERS)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "talker.safetensors"
    save_checkpoint(MODEL, path)
    return path


@pytest.fixture(scope="module")
def continuation(path):
    with gptserve.load(path) as model:
        yield lambda prompt: model.generate(prompt, **OPTIONS).text


@pytest.fixture
def chat(call, monkeypatch):
    def run(typed, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), newline="\n"))
        return call("chat", *arguments)

    return run


def test_each_piped_line_is_a_turn_of_one_conversation(chat, path, continuation):
    typed = b'\xef\xbb\xbfhi\r\n\n"""two\rlines"""\r/clear\n/system """be\nrude"""\n/bin/x\n/exit\nunread\n'
    result = chat(typed, path, "--system", "be kind", *FLAGS)
    first = continuation("s:be kind\nu:hi\na:")
    second = continuation(f"s:be kind\nu:hi\na:{first}\nu:two\nlines\na:")
    assert result.stdout.splitlines() == [first, second, continuation("s:be\nrude\nu:/bin/x\na:")]
    assert result.returncode == 0 and "reached its limit" in result.stderr


def test_a_message_is_never_taken_for_a_command_in_silence(chat, path, continuation):
    result = chat(b'/quit smoking\n/help me\n/clear the table\n"""\n/exit\n"""\n', path, *FLAGS)
    assert result.stdout.splitlines() == [continuation("u:/exit\na:")]
    assert result.returncode == 1 and result.stderr.count("that takes a text") == 3


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_pipe_in_another_encoding_is_refused(chat, path, encoding):
    result = chat("café\nthé\n".encode(encoding), path, *FLAGS)
    assert (result.returncode, result.stdout) == (1, "") and "not UTF-8" in result.stderr


def test_log_probabilities_are_refused(chat, path):
    result = chat(b"hi\n", path, "--logprobs", 1)
    assert (result.returncode, result.stdout) == (1, "") and "--logprobs" in result.stderr


def test_a_long_chat_forgets_its_oldest_turns_and_says_so(chat, path):
    result = chat(b"some more words\n" * 12 + b"x" * 300 + b"\n/what\nand on\n", path, *FLAGS)
    assert [len(answer) for answer in result.stdout.splitlines()] == [12] * 13
    assert (
        "The context of 200 tokens is nearly full, so the 2 oldest exchanges are forgotten." in result.stderr
    )
    assert "a prompt of 305 tokens" in result.stderr and "no command /what" in result.stderr
    assert result.returncode == 1


def test_the_system_prompt_and_the_newest_turns_are_what_is_kept():
    with open_engine(MODEL) as engine:
        history = History(engine, GenerationOptions(), "be kind", None)
        history.exchanges = [(letter * 17, letter * 17) for letter in "abcde"]
        turn, dropped = history.prepare("so")
    kept = "".join(f"u:{letter * 17}\na:{letter * 17}\n" for letter in "de")
    assert (TOKENIZER.decode(turn.request.tokens), dropped) == (f"s:be kind\n{kept}u:so\na:", 3)


def test_control_characters_never_reach_the_output(chat, tmp_path):
    model = reciting_model(" " * 6 + "\x1b[2J\x07ok\r\n\x9b", TOKENIZER)
    save_checkpoint(replace(model, defaults=DEFAULTS), tmp_path / "rude.safetensors")
    result = chat(b"hi\n", tmp_path / "rude.safetensors", "--max-new-tokens", 11)
    assert result.stdout == "\ufffd[2J\ufffdok\n\ufffd\n"


def test_reasoning_stays_out_of_the_answers(chat, tmp_path):
    model = saying(QWEN, {"messages": QUESTION}, "<think>\nIt may rain.\n</think>\n\nYes.")
    save_checkpoint(model, tmp_path / "thinker.safetensors")
    result = chat(QUESTION[0]["content"].encode(), tmp_path / "thinker.safetensors")
    assert result.stdout == "Yes.\n" and "Thinking: It may rain.\n" in result.stderr


def test_a_template_may_come_from_a_file(chat, tmp_path):
    (tmp_path / "play.jinja").write_text("{{ messages[-1].content }}:\n")
    result = chat(b"ROMEO\n", "--chat-template", tmp_path / "play.jinja", "--max-new-tokens", 9)
    assert result.returncode == 0 and result.stdout.strip()


def test_a_model_with_no_template_says_what_to_do(chat):
    result = chat(b"hi\n")
    assert result.returncode == 1 and not result.stdout
    assert "shakespeare has no chat template" in result.stderr and "--chat-template" in result.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(path, continuation):
    with on_a_terminal(
        "chat", path, *FLAGS, "--max-new-tokens=100000", "--on-context-full=slide"
    ) as terminal:
        terminal.read_until(">>> ")
        terminal.type("hllo\x1b[D\x1b[D\x1b[De\r")  # The arrow key goes back for the missing letter.
        terminal.read_until(continuation("u:hello\na:"))
        terminal.type("\x03")
        terminal.read_until(">>> ")
        terminal.type("/clear\r")
        terminal.read_until("cleared")
        terminal.read_until(">>> ")
        terminal.type("\x1b[A\x1b[A\r")
        terminal.read_until(continuation("u:hello\na:"))
        terminal.type("\x03")
        terminal.read_until(">>> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
