"""Reasoning comes back apart from the answer, and only the answer is held to a form."""

import pytest

from tests.chat.test_tools import ASK, CALL, CALLED, JSON, answer_to
from tests.support.chats import ALWAYS_THINKING, PLAIN, QUESTION, QWEN, Family

THOUGHT = "It is <tool_call> wet.\n\nI <think so."
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
SPECIAL = Family(QWEN.template, (*QWEN.special, "<think>", "</think>"))
REQUIRED = ASK | {"tool_choice": "required"}
PREFILLED = {
    "messages": [*QUESTION, {"role": "assistant", "content": "<think>"}],
    "continue_final_message": True,
}


@pytest.mark.parametrize(
    ("family", "fields", "said", "expected"),
    [
        (QWEN, {}, f"{THINKING}Yes. ", (THOUGHT, "Yes. ", [], "stop")),
        (SPECIAL, {}, f"{THINKING}Yes</think>.", (THOUGHT, "Yes.", [], "stop")),
        (QWEN, {}, "<think>\n\n</think>\n\nYes.", ("", "Yes.", [], "stop")),
        (QWEN, {}, " <b>Yes <think>", ("", " <b>Yes <think>", [], "stop")),
        (QWEN, {}, "<think>\nwet </thi", ("wet </thi", "", [], "stop")),
        (QWEN, {"stop": "wet"}, f"{THINKING}It is wet.", (THOUGHT, "It is ", [], "stop")),
        (QWEN, {"reasoning_effort": "none"}, "<think>a", ("", "<think>a", [], "stop")),
        (QWEN, JSON, THINKING + '{"a": 1}', (THOUGHT, '{"a": 1}', [], "stop")),
        (SPECIAL, JSON, THINKING + '{"a": 1}', (THOUGHT, '{"a": 1}', [], "stop")),
        (QWEN, JSON, '{"a": 1}', ("", '{"a": 1}', [], "stop")),
        (QWEN, {"regex": " a"}, f"{THINKING}b", (THOUGHT, " a", [], "stop")),
        (QWEN, ASK, f"{THINKING}Wait.\n{CALL}", (THOUGHT, "Wait.", CALLED, "tool_calls")),
        (QWEN, REQUIRED, THINKING + CALL, (THOUGHT, "", CALLED, "tool_calls")),
        (QWEN, ASK | JSON, THINKING + CALL, (THOUGHT, "", CALLED, "tool_calls")),
        (ALWAYS_THINKING, {}, "Wet.\n</think>\n\nYes.", ("Wet.", "Yes.", [], "stop")),
        (ALWAYS_THINKING, {"regex": "no"}, "Wet.</think>. Yes.", ("Wet.", "no", [], "stop")),
        (ALWAYS_THINKING, PREFILLED, "Wet.</think>Yes.", ("Wet.", "Yes.", [], "stop")),
        (PLAIN, {}, "<think>a</think>b", ("", "<think>a</think>b", [], "stop")),
    ],
)
def test_reasoning_is_told_from_the_answer(family, fields, said, expected):
    assert answer_to(family, {"messages": QUESTION} | fields, said) == expected


def test_a_turn_that_owes_a_call_cannot_end_while_it_reasons():
    _, text, calls, reason = answer_to(QWEN, REQUIRED | {"max_tokens": 30, "temperature": 0}, "<think>\nNo.")
    assert (text, calls, reason) == ("", [], "length")
