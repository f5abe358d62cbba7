"""`model.chat`, whole and streamed."""

import json
from contextlib import contextmanager

import pytest

import gptserve
from gptserve.engine.chat.parts import CallStart, Reasoning, Text
from gptserve.engine.errors import ContextLengthError, InvalidRequestError
from gptserve_model.formats.checkpoint import save_checkpoint
from tests.support.chats import QUESTION, QWEN, TOOLS, babbling, saying
from tests.support.running import serving

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@contextmanager
def loaded(model, folder):
    save_checkpoint(model, folder / "talker.safetensors")
    with gptserve.load(folder / "talker.safetensors") as talker:
        yield talker


def test_reasoning_text_and_calls_come_apart_whole_or_streamed(tmp_path):
    answer = f"<think>\nIt may rain.\n</think>\n\nI will look.\n{CALL}"
    with loaded(saying(QWEN, {"messages": QUESTION, "tools": TOOLS}, answer), tmp_path) as model:
        whole = model.chat(QUESTION, tools=TOOLS, seed=0)
        *parts, streamed = model.chat(QUESTION[0]["content"], tools=TOOLS, seed=0, stream=True)
        for turn in (whole, streamed):
            (call,) = turn.tool_calls
            assert (turn.reasoning, turn.text, turn.finish_reason) == (
                "It may rain.",
                "I will look.",
                "tool_calls",
            )
            assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        assert (streamed.token_ids, streamed.usage) == (whole.token_ids, whole.usage)
        assert "".join(part.text for part in parts if isinstance(part, Reasoning)) == whole.reasoning
        assert "".join(part.text for part in parts if isinstance(part, Text)) == whole.text
        assert [part.id for part in parts if isinstance(part, CallStart)] == [call.id]

        result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        later = model.chat([*QUESTION, streamed.message, result], tools=TOOLS, max_tokens=1)
        assert later.usage.prompt_tokens > whole.usage.prompt_tokens


def test_it_answers_as_the_server_does_and_names_mistakes(tmp_path):
    options = {"seed": 3, "max_tokens": 20, "reasoning_effort": "none"}
    with serving(babbling(QWEN)) as client:
        served = client.post("/v1/chat/completions", json={"messages": QUESTION} | options).json()
    with loaded(babbling(QWEN), tmp_path) as model:
        assert (
            model.chat(QUESTION, tools=None, **options).text
            == served["choices"][0]["message"]["content"]
            != ""
        )
        with pytest.raises(InvalidRequestError, match="temprature"):
            model.chat(QUESTION, temprature=0)
        with pytest.raises(ContextLengthError):
            model.chat("雪" * 400, stream=True)
