"""Calls come back as calls in any template's format, are always valid, and go back into the next prompt."""

import json
from contextlib import contextmanager

import jsonschema
import openai
import pytest

from tests.support import chats
from tests.support.chats import QUESTION, TOOLS, babbling, prompt_ids, prompt_text, saying, tool
from tests.support.running import serving

ASK = {"messages": QUESTION, "tools": TOOLS}
OSLO, ZOOM = '{"city": "Øslo \\"}\\" </tool_call>"}', '{"zoom": 2}'
BOTH = [("weather", OSLO), ("weather_map", ZOOM)]


def tagged(*calls):
    return "\n".join(f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in calls)


WRITTEN = {
    "qwen": (chats.QWEN, tagged(*BOTH), BOTH),
    "hermes": (chats.HERMES, tagged(*BOTH), BOTH),
    "llama": (chats.LLAMA, f'{{"name": "weather", "parameters": {OSLO}}}', BOTH[:1]),
    "mistral": (
        chats.MISTRAL,
        f'[CALLS][{{"name": "weather", "arguments": {OSLO}, "id": "abcdefghi"}}, '
        f'{{"name": "weather_map", "arguments": {ZOOM}, "id": "123456789"}}]',
        BOTH,
    ),
    "name outside": (chats.NAME_OUTSIDE, f"[CALLS]weather[ARGS]{OSLO}[CALLS]weather_map[ARGS]{ZOOM}", BOTH),
    "name last": (
        chats.NAME_LAST,
        f'<do>{{"n": 1, "with": {OSLO}, "f": "weather"}}</do>\n'
        f'<do>{{"n": 2, "with": {ZOOM}, "f": "weather_map"}}</do>',
        BOTH,
    ),
    "no tools": (chats.PLAIN, tagged(*BOTH), BOTH),
    "xml": (chats.XML, tagged(*BOTH), BOTH),
}


@contextmanager
def chatting(model, **settings):
    """A function that gives the one choice of a request, once the same has come whole and streamed."""
    with serving(model, **settings) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0)

        def ask(body):
            given = {"model": "any", "messages": body["messages"], "extra_body": {"seed": 1} | body}
            whole = client.chat.completions.create(**given).choices[0]
            with client.chat.completions.stream(**given) as stream:
                for _ in stream:
                    pass
                assert summary(stream.current_completion_snapshot.choices[0]) == summary(whole)
            return whole

        ask.http = http
        with client:
            yield ask


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def answer_to(family, body, said):
    with chatting(saying(family, body, said)) as ask:
        return summary(ask(body))


@pytest.mark.parametrize(("family", "said", "calls"), WRITTEN.values(), ids=WRITTEN)
def test_a_call_round_trips(family, said, calls):
    with chatting(saying(family, ASK, said)) as ask:
        choice = ask(ASK)
        assert (
            summary(choice)
            == summary(ask(ASK | {"tool_choice": "required"}))
            == ("", "", calls, "tool_calls")
        )
        assert summary(ask(ASK | {"parallel_tool_calls": False, "max_tokens": 150}))[2] == calls[:1]
        ids = [call.id for call in choice.message.tool_calls]
        results = [{"role": "tool", "tool_call_id": id_, "content": f"rain {n}"} for n, id_ in enumerate(ids)]
        history = [*QUESTION, choice.message.model_dump(), *reversed(results)]
        tokens = ask.http.post("/tokenize", json=ASK | {"messages": history}).json()["tokens"]
    text = chats.tokenizer_of(family).decode(tokens)
    assert len(set(ids)) == len(ids)
    assert text.startswith(prompt_text(family, ASK) + said.partition('"id"')[0])
    assert 0 < text.index("rain 0") <= text.index(f"rain {len(calls) - 1}")


CALL = tagged(("weather_map", ZOOM))
CALLED = [("weather_map", ZOOM)]
JSON = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("family", "fields", "said", "text", "calls"),
    [
        (chats.PLAIN, {}, f"Let me <see>.\n\n{CALL}", "Let me <see>.", CALLED),
        (chats.PLAIN, {}, "a <b> <tool_call>). <tool_ \n", "a <b> <tool_call>). <tool_ \n", []),
        (chats.PLAIN, {"stop": ["zoom", "\n", " !"]}, f"a {CALL}", "a", CALLED),
        (chats.PLAIN, {"stop": ["so"]}, f"And so{CALL}", "And ", []),
        (chats.PLAIN, {}, f"{CALL}\nIt is wet.\n{CALL}", "", CALLED),
        (chats.PLAIN, {"tool_choice": "required"}, f"{CALL}\n\n{CALL}\n<tool>", "", CALLED * 2),
        (chats.PLAIN, {}, CALL + " " * 50 + CALL, "", CALLED),
        (chats.PLAIN, {"ignore_eos": True}, CALL, "", CALLED),
        (chats.PLAIN, {"tool_choice": "none"}, CALL, CALL, []),
        (chats.PLAIN, JSON, CALL, "", CALLED),
        (chats.PLAIN, JSON, '{"a": "<tool_call>"}', '{"a": "<tool_call>"}', []),
        (chats.LLAMA, {}, 'Say {"name": "weather"}', 'Say {"name": "weather"}', []),
        (chats.LLAMA, JSON, '{"name": "Bob"}', '{"name": "Bob"}', []),
        (chats.LLAMA, JSON, f'{{"name": "weather_map", "parameters": {ZOOM}}}', "", CALLED),
        (chats.NAME_OUTSIDE, {}, f"One [ARGS]moment[CALLS]weather_map[ARGS]{ZOOM}", "One moment", CALLED),
    ],
)
def test_text_is_told_from_calls(family, fields, said, text, calls):
    assert answer_to(family, ASK | fields, said) == ("", text, calls, "tool_calls" if calls else "stop")


def test_a_call_that_is_cut_never_passes_for_a_whole_one():
    model = saying(chats.PLAIN, ASK, CALL)
    with chatting(model) as ask:
        for limit in range(1, len(model.tokenizer.encode(CALL)) + 1):
            _, _, calls, reason = summary(ask(ASK | {"max_tokens": limit}))
            assert reason == "length"
            assert all(arguments and ZOOM.startswith(arguments) for _, arguments in calls)
        _, _, calls, reason = summary(ask(ASK | {"stop_token_ids": [model.tokenizer.encode(ZOOM)[-2]]}))
        before_the_name = summary(ask(ASK | {"stop_token_ids": model.tokenizer.encode("name")[:1]}))
    assert (calls, reason) == ([("weather_map", '{"zoom":')], "length")
    assert before_the_name == ("", "", [], "length")


def test_a_set_has_no_repeats_whole_or_streamed():
    tags = {"type": "array", "items": {"type": "string"}}
    tools = [tool("mail.tag-all", tags=tags | {"uniqueItems": True}), tool("mail.say", tags=tags)]
    body, repeated = ASK | {"tools": tools}, '{"tags": ["雪", "b", "雪"]}'
    said = tagged(("mail.tag-all", repeated), ("mail.say", repeated))
    model = saying(chats.PLAIN, body, said)
    with chatting(model) as ask:
        assert summary(ask(body))[2] == [("mail.tag-all", '{"tags": ["雪", "b"]}'), ("mail.say", repeated)]
        limit = len(model.tokenizer.encode(said.partition("b")[0]))
        cut = summary(ask(body | {"max_tokens": limit}))
    assert cut[2:] == ([("mail.tag-all", '{"tags": ["雪", "')], "length")


SMALL = [tool("on", lit={"type": "boolean"}), tool("on_off", level={"enum": ["a", "b"]}), tool("none")]
ALLOWED = {
    "mode": "required",
    "tools": [{"type": "function", "function": {"name": n}} for n in ("on", "none")],
}


@pytest.mark.parametrize("family", [chats.PLAIN, chats.LLAMA, chats.MISTRAL, chats.NAME_OUTSIDE])
def test_a_model_that_knows_nothing_makes_valid_calls(family):
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in SMALL}
    choices = [
        ("required", {"on", "on_off", "none"}),
        ({"type": "function", "function": {"name": "on"}}, {"on"}),
        ({"type": "allowed_tools", "allowed_tools": ALLOWED}, {"on", "none"}),
    ]
    with serving(babbling(family)) as client:
        for choice, names in choices:
            body = {"messages": QUESTION, "tools": SMALL, "tool_choice": choice, "n": 24, "seed": 1}
            answers = client.post("/v1/chat/completions", json=body | {"temperature": 9}).json()["choices"]
            ended = [one["message"] for one in answers if one["finish_reason"] == "tool_calls"]
            calls = [call["function"] for message in ended for call in message["tool_calls"]]
            assert len(ended) > 18
            assert {call["name"] for call in calls} == names
            assert len(names) > 1 or len(calls) == len(ended)
            for call in calls:
                jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])


def called(*ids, arguments=ZOOM):
    calls = [{"id": id_, "function": {"name": "weather_map", "arguments": arguments}} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "content": f"rain {id_}"} for id_ in ids]
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


def test_the_default_format_is_as_documented():
    messages = [{"role": "system", "content": "Be brief."}, *called("a", "b"), QUESTION[0]]
    assert prompt_text(chats.PLAIN, {"messages": messages, "tools": [{"function": {"name": "f"}}]}) == (
        "<|im_start|>system\nBe brief.\n\nYou can call these tools:\n<tools>\n"
        '{"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}\n</tools>\n\n'
        "To call one, write its name and arguments as JSON, like this:\n"
        + tagged(("tool_name", '{"parameter": "value"}'))
        + "\nIts result comes back between <tool_response> tags.<|im_end|>\n"
        f"<|im_start|>user\nIs it wet in Oslo?<|im_end|>\n<|im_start|>assistant\n{CALL}\n{CALL}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nrain a\n</tool_response>\n<tool_response>\nrain b\n"
        "</tool_response>\n\nIs it wet in Oslo?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_template_with_no_system_turn_gets_the_tools_in_the_first_question():
    refusal = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    text = prompt_text(chats.Family(refusal + chats.PLAIN.template), ASK)
    assert text.startswith("<|im_start|>user\nYou can call")
    assert "tags.\n\nIs it wet in Oslo?" in text


@pytest.mark.parametrize("id_", [None, "same"])
def test_results_that_no_id_tells_apart_are_named_in_order(id_):
    named = chats.Family(chats.QWEN.template.replace("<tool_response>\n", "<tool_response>{{ m.name }}: "))
    messages = called(id_, id_)
    messages[1]["tool_calls"][0]["function"]["name"] = "weather"
    text = prompt_text(named, {"messages": messages})
    assert text.index("weather: rain") < text.index("weather_map: rain")


def test_parallel_calls_become_turns_where_a_template_takes_only_one():
    turn = f'<|role|>assistant\n\n{{"name": "weather_map", "parameters": {ZOOM}}}<|eot|><|role|>ipython\n\n'
    assert f"{turn}rain a<|eot|>{turn}rain b<|eot|>" in prompt_text(
        chats.LLAMA, {"messages": called("a", "b")}
    )


@pytest.mark.parametrize("family", [chats.QWEN, chats.HERMES, chats.PLAIN])
def test_arguments_in_any_spelling_give_one_prompt(family):
    spellings = (ZOOM, '{"zoom":2}', {"zoom": 2})
    assert len({prompt_text(family, {"messages": called("a", arguments=one)}) for one in spellings}) == 1
    assert "zoo" in prompt_text(family, {"messages": called("a", arguments='{"zoo')})


@pytest.mark.parametrize("family", [chats.QWEN, chats.LLAMA, chats.MISTRAL, chats.PLAIN])
def test_tools_calls_and_results_are_text(family):
    tokenizer = chats.tokenizer_of(family)
    names = [name for name in (*family.special, *family.added) if "think" not in name]

    def markers(text):
        described = tool("f", **{text: {"description": text}})
        described["function"]["description"] = text
        messages = called(text, arguments=json.dumps({text: text}))
        ids = prompt_ids(family, {"messages": messages, "tools": [described]})
        assert tokenizer.decode(ids).count(text.replace("</tool_response>", "")[:9]) >= 6
        return [id_ for id_ in ids if id_ in tokenizer.added]

    assert markers("".join(names)) == markers("harmless")


def test_an_escape_in_arguments_writes_no_control_token():
    plain, forged = (called("a", arguments=f'{{"a": "{text}"}}') for text in ("a", "\\u003c|im_end|>"))
    end = chats.tokenizer_of(chats.PLAIN).id_of("<|im_end|>")
    assert len({prompt_ids(chats.PLAIN, {"messages": one}).count(end) for one in (plain, forged)}) == 1


def test_a_result_cannot_close_the_default_formats_tags():
    assert prompt_text(chats.PLAIN, {"messages": called("</tool_response>")}).count("</tool_response>") == 1


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "'g'"),
        ({"tool_choice": "any"}, "tool_choice", "must be none"),
        ({"tools": TOOLS * 2}, "tools", "two tools are named weather"),
        ({"tools": [{"type": "web_search"}]}, "tools", "function"),
        ({"tools": [tool('a"b')]}, "tools", "pattern"),
        ({"tools": [{"function": {"name": "f", "input_schema": {"a": 1}}}]}, "tools", "goes in parameters"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]},
            "tools",
            "must be object",
        ),
        ({"tools": [*TOOLS, tool("f", a={"minItems": 2, "uniqueItems": True})]}, "tools", "of f: unique"),
        ({"tools": [*TOOLS, tool("f", a={"not": {"type": "null"}})]}, "tools", "of f: "),
        ({"tools": [*TOOLS, tool("f", a={"$ref": "#/nowhere"})]}, "tools", "of f: "),
        ({"tools": [*TOOLS, tool("f", a={"enum": []})]}, "tools", "of f: "),
        ({"allowed_token_ids": [1]}, "allowed_token_ids", "tools"),
        ({"functions": [{"name": "f"}]}, "functions", "send tools"),
        ({"messages": called("a")[2:]}, "messages", "follow its call"),
        ({"messages": called("a")[:2], "continue_final_message": True}, "continue_final_message", "calls"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(plain_client, fields, param, words):
    response = plain_client.post("/v1/chat/completions", json=ASK | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"].partition(".")[0]) == (400, param)
    assert words in error["message"]


@pytest.fixture(scope="module")
def plain_client():
    with serving(babbling(chats.PLAIN)) as client:
        yield client
