"""`/v1/messages`, through the real `anthropic` package, which checks each answer against its own types."""

import re
from itertools import groupby

import anthropic
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from gptserve.api.intake.body import MAX_BODY_BYTES
from gptserve.api.routes.anthropic.body import MessageBody
from tests.api.test_responses import Place
from tests.support import chats
from tests.support.clients import read_events
from tests.support.dialects import (
    CHAT_HISTORY,
    CHAT_TOOLS,
    END,
    HELLO,
    REASONING,
    TOKENIZER,
    WEATHER,
    anthropic_of,
    assert_same_tokens_as_chat,
    calling_model,
    recording,
)

ASK = {"model": "any", "messages": HELLO, "max_tokens": 12}
SEED = {"seed": 3}
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [
    {"name": name, "description": "Looks it up.", "input_schema": WEATHER, **CACHED}
    for name in ("weather", "time")
]
HISTORY = [
    {"role": "user", "content": "Weather?"},
    {"role": "user", "content": [{"type": "text", "text": "And time?", **CACHED}]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Two calls.", "signature": "any"},
            {"type": "text", "text": "Looking."},
            {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
            {"type": "tool_use", "id": "b", "name": "time", "input": {"city": "Rome"}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "rain"}]},
            {"type": "tool_result", "tool_use_id": "b", "content": "no clock", "is_error": True},
            {"type": "text", "text": "Thanks."},
        ],
    },
]
PREFILL = [*HELLO, {"role": "assistant", "content": "Well"}]


@pytest.fixture(scope="module")
def client():
    with recording() as client:
        yield client


@pytest.fixture(scope="module")
def sdk(client):
    return anthropic_of(client)


@pytest.fixture(scope="module")
def caller():
    with recording(calling_model()) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({}, {}),
        (
            {"system": [{"type": "text", "text": "Be brief.", **CACHED}], **CACHED},
            {"messages": [CHAT_HISTORY[0], *HELLO]},
        ),
        (
            {"system": "Be brief.", "messages": HISTORY, "tools": TOOLS},
            {"messages": CHAT_HISTORY, "tools": CHAT_TOOLS},
        ),
        ({"messages": PREFILL}, {"messages": PREFILL, "continue_final_message": True}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        ({"output_config": {"format": {"type": "json_schema", "schema": WEATHER}}}, {"json_schema": WEATHER}),
    ],
)
def test_a_message_has_the_tokens_of_the_same_chat(client, sdk, fields, chat):
    message = sdk.messages.create(**ASK | fields, extra_body=SEED)
    choice = assert_same_tokens_as_chat(client, **ASK | SEED | chat)
    assert [block.text for block in message.content] == [choice["message"]["content"]]
    counted = {name: value for name, value in (ASK | fields).items() if name != "max_tokens"}
    assert sdk.messages.count_tokens(**counted).input_tokens == client.requests[-1].answer.prompt_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5, "top_p": 0.6, "top_k": 9},
        {"stop_token_ids": list(range(40)), "min_tokens": 5},
        {"logit_bias": {END: 100}, "ignore_eos": True, "skip_special_tokens": False},
    ],
)
def test_the_options_of_every_route_apply_on_the_beta_route_too(client, sdk, options):
    message = sdk.beta.messages.create(**ASK, betas=["any"], extra_body=SEED | options)
    choice = assert_same_tokens_as_chat(client, **ASK | SEED | options)
    assert message.content[0].text == choice["message"]["content"]


def test_the_stream_helper_builds_the_same_message(sdk):
    fields = ASK | {"max_tokens": 100, "output_format": Place, "extra_body": SEED}
    with sdk.messages.stream(**fields) as stream:
        text = "".join(stream.text_stream)
        final = stream.get_final_message()
    whole = sdk.messages.parse(**fields)
    assert final.parsed_output == whole.parsed_output == Place.model_validate_json(text)
    assert (final.stop_reason, final.usage, final.content) == ("end_turn", whole.usage, whole.content)
    assert whole._request_id


def test_thinking_text_and_calls_are_blocks_in_order(caller):
    sdk, fields = anthropic_of(caller), ASK | {"tools": TOOLS, "max_tokens": 200}
    with sdk.messages.stream(**fields) as stream:
        edges = [(event.type, event.index) for event in stream if event.type.endswith(("k_start", "k_stop"))]
        final = stream.get_final_message()
    assert edges == [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    thinking_tokens = len(caller.engine.model.tokenizer.encode(REASONING))
    for message in (final, sdk.messages.create(**fields)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Two calls.", "Looking.", "tool_use")
        assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Oslo"), ("time", "Rome")]
        assert thinking.signature
        assert message.usage.output_tokens_details.thinking_tokens == thinking_tokens
    assert_same_tokens_as_chat(caller, messages=HELLO, tools=CHAT_TOOLS)

    cut = sdk.messages.create(**fields | {"max_tokens": final.usage.output_tokens - 8})
    assert (cut.stop_reason, cut.content[-1].name, cut.content[-1].input) == ("max_tokens", "time", {})


def test_omitted_thinking_still_reaches_the_next_prompt(client, sdk, caller):
    fields = ASK | {"tools": TOOLS, "max_tokens": 200, "thinking": {"type": "adaptive", "display": "omitted"}}
    with anthropic_of(caller).messages.stream(**fields) as stream:
        thinking = stream.get_final_message().content[0]
    assert thinking.thinking == ""
    turn = {"role": "assistant", "content": [thinking, *HISTORY[2]["content"][1:]]}
    sdk.messages.create(**ASK | {"messages": [*HISTORY[:2], turn, HISTORY[3]]}, extra_body=SEED)
    assert_same_tokens_as_chat(client, **ASK | SEED | {"messages": CHAT_HISTORY[1:]})


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "none"}, [[]]),
        ({"type": "any", "disable_parallel_tool_use": True}, [["weather"], ["time"]]),
        ({"type": "tool", "name": "time"}, [["time"]]),
    ],
)
def test_the_choice_of_tools_binds_a_random_model(sdk, choice, names):
    for seed in range(4):
        fields = ASK | {"tools": TOOLS, "tool_choice": choice, "max_tokens": 90, "extra_body": {"seed": seed}}
        blocks = sdk.messages.create(**fields).content
        assert [block.name for block in blocks if block.type == "tool_use"] in names


def test_a_calls_input_keeps_every_digit():
    tool = chats.tool("f", x={"type": "number"})
    call = '<tool_call>\n{"name": "f", "arguments": {"x": 9007199254740993.5}}\n</tool_call>'
    with recording(chats.saying(chats.QWEN, {"messages": HELLO, "tools": [tool]}, call)) as client:
        ours = {"name": "f", "description": "A tool.", "input_schema": tool["function"]["parameters"]}
        response = client.post("/v1/messages", json=ASK | {"tools": [ours], "max_tokens": 99})
    assert response.json(parse_float=str)["content"][0]["input"] == {"x": "9007199254740993.5"}


def test_events_are_named_and_in_order(client):
    events = read_events(client, "POST", "/v1/messages", json=ASK | {"stream": True})
    assert [event.event for event in events] == [event.json()["type"] for event in events]
    assert [name for name, _ in groupby(event.event for event in events)] == [
        "message_start", "content_block_start", "content_block_delta", "content_block_stop",
        "message_delta", "message_stop",
    ]  # fmt: skip
    assert events[1].json()["content_block"] == {"type": "text", "text": ""}


@pytest.mark.parametrize(
    ("fields", "reason", "sequence"),
    [
        ({}, "max_tokens", None),
        ({"messages": [{"role": "user", "content": "a" * 1175}]}, "model_context_window_exceeded", None),
        ({"stop_sequences": ["x", "cd", "de"], "extra_body": {"regex": "abcdef"}}, "stop_sequence", "cd"),
        ({"stop_sequences": ["x"], "extra_body": {"regex": "abc"}}, "end_turn", None),
        (
            {"stop_sequences": ["x", TOKENIZER.label(END)], "extra_body": {"logit_bias": {END: 100}}},
            "stop_sequence",
            TOKENIZER.label(END),
        ),
    ],
)
def test_a_message_says_why_it_ended(sdk, fields, reason, sequence):
    with sdk.messages.stream(**ASK | fields) as stream:
        for message in (stream.get_final_message(), sdk.messages.create(**ASK | fields)):
            assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_cached_tokens_are_counted_apart_and_shared_only_by_one_key_and_user(client):
    def usage(user, **key):
        fields = ASK | {"messages": [{"role": "user", "content": "b" * 100}], "metadata": {"user_id": user}}
        first = next(iter(anthropic_of(client, **key).messages.create(**fields, stream=True)))
        return first.message.usage

    cold, warm = usage("ann", api_key="one"), usage("ann", auth_token="one")
    assert warm.input_tokens + warm.cache_read_input_tokens == cold.input_tokens > warm.input_tokens
    assert usage("bob", api_key="one") == usage("ann", api_key="two") == cold


def test_models_are_listed(sdk):
    (model,) = sdk.models.list()
    assert (model.id, model.display_name, model.max_input_tokens) == ("random", "random", 1200)
    assert sdk.models.retrieve("random") == model


def user_sends(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (user_sends({"type": "image", "source": {}}), "messages: .*image"),
        (user_sends({"type": "document", "source": {}}), "messages: .*document"),
        (user_sends({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}), "image"),
        (user_sends({"type": "tool_result", "tool_use_id": "a", "status": "running"}), "status"),
        (user_sends({"type": "text"}), "text needs text"),
        (user_sends("text"), "list of blocks"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking"}]}]},
            "redacted_thinking",
        ),
        ({"messages": HISTORY[:3]}, "tool_result"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": "a" * 1300}]}, "^prompt is too long"),
        ({"system": [{"type": "image"}]}, "system: .*image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools: .*web_search_20250305"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: .*name"),
        ({"thinking": {"type": "between_tools"}}, "between_tools"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "dog"}}}},
            "^output_config.format",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"logprobs": True}, "logprobs"),
        ({"max_tokens": "many"}, "max_tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, named):
    response = client.post("/v1/messages", json=ASK | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert re.search(named, error.message)


def test_each_field_of_the_package_is_read_refused_or_known_to_be_harmless():
    harmless = {"cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"}
    harmless |= {"fallbacks", "fallback_credit_token", "server_timeout_minutes"}
    headers = {"betas", "user_profile_id", "workspace_id"}
    read = MessageBody.model_fields.keys() | {"max_tokens", "stop_sequences"}
    known = read | MessageBody.UNSUPPORTED.keys() | harmless | headers
    assert MessageCreateParamsBase.__annotations__.keys() - known == set()


def test_errors_from_outside_the_route_have_anthropics_shape_too():
    def refusal(call, **fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            call(**fields)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, caught.value.body["error"]["type"]

    server = {"api_key": ["secret"], "cors_origin": ["http://page.example"]}
    with recording(server=server, start=False, max_batch=1, max_queue=0) as client:
        sdk, stranger = anthropic_of(client, api_key="secret"), anthropic_of(client, api_key="wrong")
        assert refusal(stranger.messages.create, **ASK) == (401, "authentication_error")
        assert refusal(stranger.models.list) == (401, "authentication_error")
        assert refusal(sdk.messages.batches.list) == (404, "not_found_error")
        assert refusal(sdk.messages.create, **ASK, system="a" * MAX_BODY_BYTES) == (413, "request_too_large")
        waiting = sdk.messages.create(**ASK, stream=True)
        assert refusal(sdk.messages.create, **ASK) == (429, "rate_limit_error")

        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        preflight = client.options("/v1/messages", headers={"Origin": "http://page.example"} | asking)
        assert preflight.headers["access-control-allow-headers"] == "x-api-key"

        client.engine.close()
        assert refusal(lambda: list(waiting)) == (200, "api_error")
