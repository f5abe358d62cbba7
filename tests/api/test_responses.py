"""`/v1/responses`, through the real `openai` package, which checks each answer against its own types."""

from itertools import groupby
from typing import Literal

import openai
import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import BaseModel

from gptserve.api.routes.responses.body import ResponseBody
from tests.support.clients import read_events
from tests.support.dialects import (
    CHAT_HISTORY,
    CHAT_TOOLS,
    END,
    HELLO,
    REASONING,
    WEATHER,
    assert_same_tokens_as_chat,
    calling_model,
    openai_of,
    recording,
)

ASK = {"model": "any", "input": "hello"}
SHORT = {"seed": 3, "max_tokens": 12}
TOOLS = [{"type": "function", "strict": True, **tool["function"]} for tool in CHAT_TOOLS]
HISTORY = [
    {"role": "user", "content": [{"type": "input_text", "text": text} for text in ("Weather?", "And time?")]},
    {
        "type": "reasoning",
        "id": "r",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Two calls."}],
    },
    {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Looking."}],
    },
    {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'},
    {"type": "function_call", "call_id": "b", "name": "time", "arguments": '{"city": "Rome"}'},
    {"type": "function_call_output", "call_id": "a", "output": "rain"},
    {
        "type": "function_call_output",
        "call_id": "b",
        "output": [{"type": "input_text", "text": "Error: no clock"}],
    },
    {"role": "user", "content": "Thanks."},
]


class Place(BaseModel):
    city: Literal["Oslo", "Rome"]


@pytest.fixture(scope="module")
def client():
    with recording() as client:
        yield client


@pytest.fixture(scope="module")
def sdk(client):
    return openai_of(client)


@pytest.fixture(scope="module")
def caller():
    with recording(calling_model()) as client:
        yield client


def steps(events):
    """The types of the events in order, with a run of deltas as one."""
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({}, {}),
        (
            {"instructions": "Rhyme.", "text": {"verbosity": "low"}},
            {"messages": [{"role": "system", "content": "Rhyme.\nKeep your answer brief."}, *HELLO]},
        ),
        (
            {"input": HISTORY[:3] + HELLO, "reasoning": {"context": "current_turn"}},
            {"messages": [CHAT_HISTORY[1], {"role": "assistant", "content": "Looking."}, *HELLO]},
        ),
        ({"temperature": 0.5, "top_p": 0.6}, {"temperature": 0.5, "top_p": 0.6}),
        (
            {"input": [{"role": "developer", "content": "Be brief."}, *HELLO]},
            {"messages": [CHAT_HISTORY[0], *HELLO]},
        ),
        (
            {"instructions": "Be brief.", "input": HISTORY, "tools": TOOLS},
            {"messages": CHAT_HISTORY, "tools": CHAT_TOOLS},
        ),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": WEATHER}}},
            {"json_schema": WEATHER},
        ),
        (
            {"store": True, "include": ["reasoning.encrypted_content"], "service_tier": "auto", "tools": []},
            {},
        ),
    ],
)
def test_a_response_has_the_tokens_of_the_same_chat(client, sdk, fields, chat):
    response = sdk.responses.create(**ASK | fields, max_output_tokens=12, extra_body={"seed": 3})
    choice = assert_same_tokens_as_chat(client, **{"messages": HELLO} | SHORT | chat)
    assert response.output_text == choice["message"]["content"]
    assert not response.store


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2, "repetition_penalty": 3},
        {"stop_token_ids": list(range(40)), "min_tokens": 5},
        {"logit_bias": {END: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"chat_template_kwargs": {"greeting": "Hi."}, "add_generation_prompt": False},
    ],
)
def test_the_options_of_every_route_apply(client, sdk, options):
    response = sdk.responses.create(**ASK, extra_body=SHORT | options)
    choice = assert_same_tokens_as_chat(client, messages=HELLO, **SHORT | options)
    assert response.output_text == choice["message"]["content"]


def test_the_stream_helper_parses_structured_output(sdk):
    with sdk.responses.stream(**ASK, text_format=Place, extra_body={"seed": 1}) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert steps(events) == [
        "created", "in_progress", "output_item.added", "content_part.added", "output_text.delta",
        "output_text.done", "content_part.done", "output_item.done", "completed",
    ]  # fmt: skip
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[2].item.content, events[3].part.text, events[0].response.output) == ([], "", [])
    assert "".join(event.delta for event in events[4:-4]) == final.output_text
    whole = sdk.responses.parse(**ASK, text_format=Place, extra_body={"seed": 1})
    assert final.output_parsed == whole.output_parsed == Place.model_validate_json(whole.output_text)
    assert (final.status, final.output[0].status, final.usage) == ("completed", "completed", whole.usage)


def test_reasoning_text_and_calls_are_items_in_order(caller):
    sdk, fields = openai_of(caller), ASK | {"tools": TOOLS, "top_logprobs": 1}
    with sdk.responses.stream(**fields) as stream:
        events = list(stream)
        final = stream.get_final_response()

    def with_part(kind):
        return ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]

    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = (with_part("reasoning_text"), with_part("output_text"), call, call)
    inner = [step for item in items for step in ("output_item.added", *item, "output_item.done")]
    assert steps(events) == ["created", "in_progress", *inner, "completed"]
    for event in events[2:-1]:
        assert (getattr(event, "item_id", None) or event.item.id) == final.output[event.output_index].id

    tokenizer = caller.engine.model.tokenizer
    for response in (final, sdk.responses.create(**fields)):
        reasoning, message, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Two calls.", "Looking.")
        assert [(call.name, call.arguments, call.status) for call in calls] == [
            ("weather", '{"city": "Oslo"}', "completed"),
            ("time", '{"city": "Rome"}', "completed"),
        ]
        assert "".join(entry.token for entry in message.content[0].logprobs).strip() == "Looking."
        assert response.usage.output_tokens_details.reasoning_tokens == len(tokenizer.encode(REASONING))
    assert_same_tokens_as_chat(caller, messages=HELLO, tools=CHAT_TOOLS)


def test_reasoning_is_its_own_summary_when_one_is_asked_for(caller):
    with openai_of(caller).responses.stream(**ASK, tools=TOOLS, reasoning={"summary": "auto"}) as stream:
        events = [event for event in stream if "summary" in event.type]
        reasoning = stream.get_final_response().output[0]
    names = ["part.added", "text.delta", "text.done", "part.done"]
    assert steps(events) == [f"reasoning_summary_{name}" for name in names]
    assert "".join(event.delta for event in events[1:-2]) == reasoning.summary[0].text == "Two calls."


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_output_can_be_sent_back_as_input(client, sdk, caller, kept):
    first = openai_of(caller).responses.create(**ASK, tools=TOOLS, include=["reasoning.encrypted_content"])
    reasoning, *others = (item.to_dict() for item in first.output)
    results = [
        item | {"call_id": call["call_id"]} for item, call in zip(HISTORY[5:7], others[1:], strict=True)
    ]
    items = [HISTORY[0], {"type": "reasoning", kept: reasoning[kept]}, *others, *results, HISTORY[-1]]
    sdk.responses.create(model="any", input=items, tools=TOOLS, extra_body=SHORT)
    assert_same_tokens_as_chat(client, messages=CHAT_HISTORY[1:], tools=CHAT_TOOLS, **SHORT)
    assert "(Two calls.)" in client.engine.model.tokenizer.decode(client.requests[-1].tokens)


def test_a_call_that_is_cut_short_is_incomplete(caller):
    whole = openai_of(caller).responses.create(**ASK, tools=TOOLS)
    cut = openai_of(caller).responses.create(
        **ASK, tools=TOOLS, max_output_tokens=whole.usage.output_tokens - 8
    )
    assert [item.status for item in (*cut.output, cut)] == ["completed"] * 3 + ["incomplete"] * 2


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "none"}, [[]]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [["weather"], ["time"]]),
        ({"tool_choice": {"type": "function", "name": "time"}}, [["time"]]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "function", "name": "time"}],
                },
                "parallel_tool_calls": False,
            },
            [["time"]],
        ),
    ],
)
def test_the_choice_of_tools_binds_a_random_model(sdk, fields, names):
    for seed in range(4):
        response = sdk.responses.create(
            **ASK | fields, tools=TOOLS, max_output_tokens=90, extra_body={"seed": seed}
        )
        assert [item.name for item in response.output if item.type == "function_call"] in names


def test_events_are_named_and_a_cut_answer_is_incomplete(client):
    events = read_events(client, "POST", "/v1/responses", json=ASK | {"stream": True, "max_output_tokens": 5})
    assert [event.event for event in events] == [event.json()["type"] for event in events]
    response = events[-1].json()["response"]
    assert (events[-1].event, response["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (response["usage"]["output_tokens"], response["max_output_tokens"]) == (5, 5)


def test_log_probabilities_are_chats(client, sdk):
    fields = ASK | {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "extra_body": SHORT}
    (part,) = sdk.responses.create(**fields).output[0].content
    choice = assert_same_tokens_as_chat(client, messages=HELLO, logprobs=True, top_logprobs=2, **SHORT)
    for ours, chats in zip(part.logprobs, choice["logprobs"]["content"], strict=True):
        assert (ours.token, ours.bytes, ours.logprob) == (chats["token"], chats["bytes"], chats["logprob"])
        assert [one.logprob for one in ours.top_logprobs] == [one["logprob"] for one in chats["top_logprobs"]]
    events = list(sdk.responses.create(**fields, stream=True))
    streamed = [entry for event in events[4:-4] for entry in event.logprobs]
    assert [entry.logprob for entry in streamed] == [entry.logprob for entry in part.logprobs]
    assert events[-1].response.output[0].content == [part]


def test_usage_counts_the_prompt_and_its_cached_part(sdk):
    fields = ASK | {"input": "a" * 100}
    first, again, other = (
        sdk.responses.create(**fields, max_output_tokens=2, prompt_cache_key=key).usage for key in "aab"
    )
    assert [usage.input_tokens_details.cached_tokens > 0 for usage in (first, again, other)] == [0, 1, 0]
    length = len(f"user: {fields['input']}\nassistant: ")
    assert (again.input_tokens, again.output_tokens, again.total_tokens) == (length, 2, length + 2)
    assert sdk.responses.input_tokens.count(**fields).input_tokens == length


def test_a_long_prompt_is_refused_unless_it_may_be_truncated(sdk):
    fields = ASK | {"input": "a" * 1300, "max_output_tokens": 1}
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.responses.create(**fields)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    usage = sdk.responses.create(**fields, truncation="auto").usage
    assert usage.cropped_tokens == usage.input_tokens - 1200


def user_sends(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": {"id": "c"}}, "conversation", "whole conversation"),
        ({"background": True}, "background", "not supported"),
        ({"prompt": {"id": "p"}}, "prompt", "not supported"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input", "item_reference"),
        ({"input": [{"id": "m"}]}, "input", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input", "encrypted_content"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "arguments"),
        ({"input": [{"type": ["message"]}]}, "input", "type"),
        ({"input": [{"role": "king", "content": "a"}]}, "input", "assistant"),
        (
            {"input": [{"role": "assistant", "content": "", "reasoning_content": "Hm."}]},
            "input",
            "reasoning_",
        ),
        ({"input": [CHAT_HISTORY[3]]}, "input", "tool_call_id"),
        ({"input": []}, "input", "at least 1"),
        (user_sends({"type": "input_image", "image_url": "data:,"}), "input", "input_image"),
        (user_sends({"type": "input_file", "file_id": "f"}), "input", "input_file"),
        (user_sends({"type": "input_text", "text": 1}), "input", "a string"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": CHAT_TOOLS}, "tools", "beside its type"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools", "defer_loading"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"text": {"verbosity": ["low"]}}, "text.verbosity", "low, medium"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "dog"}}}}, "text.format", "dog"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "text.format", "only one"),
        ({"reasoning": {"mode": "pro"}}, "reasoning", "mode"),
        ({"max_output_tokens": 1, "max_tokens": 2}, "max_tokens", "only one"),
        ({"n": 2}, "n", "1"),
        ({"typical_p": 0.5}, "typical_p", "not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, param, named):
    response = client.post("/v1/responses", json=ASK | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert named in response.json()["error"]["message"]


def test_each_field_of_the_package_is_read_refused_or_known_to_be_harmless():
    harmless = {"store", "service_tier", "prompt_cache_retention", "storage_routing", "access_programs"}
    harmless |= {"background_options", "image", "max_tool_calls"}  # These only tune what is refused.
    known = ResponseBody.model_fields.keys() | ResponseBody.UNSUPPORTED.keys() | harmless
    assert ResponseCreateParamsBase.__annotations__.keys() - known == set()


def test_there_are_no_stored_responses(sdk):
    for call in (sdk.responses.retrieve, sdk.responses.delete, sdk.responses.cancel):
        with pytest.raises(openai.NotFoundError, match=r"not stored.*/v1/responses/resp_1"):
            call("resp_1")


def test_a_failure_in_a_stream_raises():
    with recording() as client:
        client.engine.on_failure = lambda: None
        client.engine.runner.step = lambda _: 1 / 0
        events = read_events(client, "POST", "/v1/responses", json=ASK | {"stream": True})
    assert [event.event for event in events][2:] == ["error", "response.failed"]
    failed = openai.types.responses.ResponseFailedEvent.model_validate(events[-1].json())
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    with recording(start=False) as client:
        stream = openai_of(client).responses.create(**ASK, stream=True)
        client.engine.close()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
