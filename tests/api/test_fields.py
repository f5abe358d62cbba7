"""No field is dropped: what changes the prompt or the answer is honoured, or refused by name."""

import json
from dataclasses import replace

import pytest
import transformers
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from gptserve.api.routes.openai.chat import ChatBody
from gptserve.api.routes.openai.completions import CompletionBody
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from tests.api.test_openai import HELLO, MODEL, TOKENIZER
from tests.engine.decoding.test_text import byte_level, sentencepiece_style
from tests.support.clients import read_events
from tests.support.guessing import always_guess
from tests.support.models import reciting_model
from tests.support.running import answer, open_engine, serving

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {"/generate": {"prompt": "hello"}, COMPLETIONS: {"prompt": "hello"}, CHAT: {"messages": HELLO}}
HARMLESS = """
    metadata store service_tier prediction parallel_tool_calls prompt_cache_options prompt_cache_retention
    early_stopping use_mtp use_cache cache_implementation cache_config max_cache_len renormalize_logits
    remove_invalid_values output_attentions output_hidden_states output_scores output_logits pad_token_id
    return_dict_in_generate is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
    assistant_lookbehind target_lookbehind compile_config disable_compile continuous_batching_config
    low_memory prefill_chunk_size transformers_version
"""


@pytest.fixture(scope="module")
def client():
    with serving(MODEL) as client:
        yield client


def post(client, path, **fields):
    return client.post(path, json=BODIES[path] | fields)


def outcome(client, path, **fields):
    """What a request gives, without what differs each time."""
    body = post(client, path, **{"seed": 1} | fields).json()
    assert "error" not in body, body
    return body.get("choices") or body["token_ids"]


@pytest.mark.parametrize(("body", "theirs"), [(ChatBody, ChatParams), (CompletionBody, CompletionParams)])
def test_each_field_of_openai_and_transformers_is_read_refused_or_known_to_be_harmless(body, theirs):
    read = {"best_of"} | {
        alias
        for name, field in body.model_fields.items()
        for alias in getattr(field.validation_alias, "choices", [name])
    }
    documented = {*theirs.__annotations__, *transformers.GenerationConfig().to_dict()}
    unplaced = documented - read - body.UNSUPPORTED.keys() - set(HARMLESS.split())
    assert [name for name in unplaced if not name.startswith("_")] == []


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"max_completion_tokens": 5, "max_tokens": 9}, {"max_tokens": 5}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"stop_sequences": ["a", "e"], "stop": []}, {"stop": ["a", "e"]}),
        ({"stop_strings": "a", "logit_bias": {"3": 5}}, {"stop": ["a"], "logit_bias": {"3": 5}}),
        ({"do_sample": False, "temperature": 2}, {"temperature": 0}),
        ({"num_return_sequences": 2}, {"n": 2}),
        ({"logit_bias": [[5, 4.0], [6, False]]}, {"logit_bias": {"5": 4, "6": -100}}),
        ({"reasoning_effort": "none", "user": 7, "best_of": 1, "verbosity": "medium"}, {}),
        ({"num_beams": 1, "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64, "x-trace": "a"}, {}),
        ({"prediction": {"type": "content", "content": "a"}, "bad_words": [], "cache_prompt": True}, {}),
    ],
)
def test_another_servers_spelling_means_what_its_users_mean(client, path, theirs, ours):
    assert outcome(client, path, **theirs) == outcome(client, path, **ours)


@pytest.mark.parametrize("path", BODIES)
def test_values_that_mean_off(client, path):
    assert (
        outcome(client, path, top_k=-1, stop="") == outcome(client, path, stop=[""]) == outcome(client, path)
    )
    assert outcome(client, path, top_p=0) == outcome(client, path, temperature=0)
    usage = post(client, path, max_tokens=-1).json()["usage"]
    assert usage["prompt_tokens"] + usage["completion_tokens"] == MODEL.info.context


def test_a_seed_of_minus_one_is_random_only_on_v1(client):
    assert len({post(client, COMPLETIONS, seed=-1).json()["seed"] for _ in range(2)}) == 2
    assert post(client, "/generate", seed=-1).json()["seed"] == -1


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["a"]},
        {"truncate_prompt_tokens": 3},
        {"no_repeat_ngram_size": 2},
        {"forced_eos_token_id": 0},
        {"prompt_logprobs": 0},
        {"web_search_options": {}},
        {"dry_multiplier": 0.8},
        {"reasoning_effort": "high"},
        {"generation_config": {"temperature": 0}},
        {"documents": [{"text": "a"}]},
        {"max_tokens": 5, "n_predict": 6},
        {"stop": "a", "stop_sequences": ["b"]},
        {"presence_penalty": 1, "repeat_last_n": 8},
        {"max_tokens": 5, "min_tokens": 6},
        {"regex": "a", "allowed_token_ids": [1]},
        {"allowed_token_ids": []},
        {"stop_token_ids": [10**6]},
        {"response_format": {"type": "text", "schema": {"type": "object"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
        {"response_format": {"type": "json_object", "regex": "a"}},
        *({name: True} for name in ("top_k", "temperature", "seed", "n", "max_tokens", "min_p")),
        {"logit_bias": {"1": True}},
        {"stop_token_ids": [True]},
    ],
    ids=json.dumps,
)
def test_what_cannot_be_honoured_is_refused_by_name(client, path, fields):
    response = post(client, path, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, list(fields)[-1])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]}, "tool_calls"),
        ({"role": "user", "content": "a", "tool_calls": [{"function": {"name": "f"}}]}, "assistant"),
        ({"role": "assistant", "content": "a", "function_call": {"name": "f"}}, "function_call"),
        ({"role": "assistant", "content": "a", "prefix": True}, "continue_final_message"),
        ({"role": "tool", "content": "a", "tool_call_id": "a"}, "follow its call"),
        ({"role": "function", "content": "a"}, "role function"),
        ({"role": "user"}, "needs content"),
    ],
)
def test_what_a_message_cannot_hold_is_named(client, message, words):
    assert words in post(client, CHAT, messages=[message]).json()["error"]["message"]


def test_what_the_openai_package_may_send_is_read(client):
    def after(**turn):
        return outcome(client, CHAT, messages=[*HELLO, {"role": "assistant", **turn}, *HELLO], max_tokens=9)

    assert after(content=None, refusal="no", tool_calls=None, audio=None) == after(content="no")
    assert after(content=[{"type": "refusal", "refusal": "no"}], tool_calls=[]) == after(content="no")
    assert after(content=None) == after(content="") != after(content="no")
    assert outcome(client, COMPLETIONS, prompt=None) == outcome(client, COMPLETIONS, prompt="")
    named = {"type": "json_schema", "json_schema": {"name": "a", "strict": None}}
    assert outcome(client, COMPLETIONS, response_format=named)[0]["text"].startswith("{")


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": {"const": [1]}},
        {"type": "json_schema", "schema": {"const": [1]}},
        {"type": "json_object", "json_schema": {"schema": {"const": [1]}}},
    ],
)
def test_a_schema_is_enforced_wherever_the_format_has_it(client, form):
    assert outcome(client, COMPLETIONS, response_format=form)[0]["text"] == "[1]"


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 4}])
@pytest.mark.parametrize(
    ("path", "fields"),
    [(COMPLETIONS, {"prompt": "a" * 130}), (CHAT, {"messages": [{"role": "user", "content": "a" * 112}]})],
)
def test_v1_crops_a_prompt_only_when_the_request_says_so(client, path, fields, limit):
    error = post(client, path, **fields, **limit).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", *fields)
    usage = post(client, path, **fields, **limit, on_context_full="slide").json()["usage"]
    assert (usage["prompt_tokens"], usage["cropped_tokens"]) == (130, 30)
    assert usage["completion_tokens"] >= 4


def test_an_answer_on_v1_still_slides(client):
    assert post(client, COMPLETIONS, prompt="a" * 99, max_tokens=9).json()["usage"]["completion_tokens"] == 9


def test_only_allowed_tokens_are_sampled(client):
    assert set(outcome(client, "/generate", allowed_token_ids=[4, 40, 200])) == {4, 40, 200}
    events = read_events(client, "GET", "/generate?prompt=a&allowed_token_ids=4&allowed_token_ids=5")
    assert {token for event in events[:-1] for token in event.json()["token_ids"]} == {4, 5}


def test_a_prompt_without_bos():
    tokenizer = Tokenizer(sentencepiece_style().to_str())
    with serving(reciting_model([5] * 9, tokenizer)) as client:
        fields = {"prompt": "the fox", "echo": True, "logprobs": 0, "max_tokens": 0}
        usual, bare = (
            outcome(client, COMPLETIONS, **fields, add_special_tokens=one) for one in (True, False)
        )
    for name in ("tokens", "text_offset"):
        assert bare[0]["logprobs"][name] == usual[0]["logprobs"][name][1:]


@pytest.fixture(scope="module")
def marking():
    """A model that writes a special token which is no end of text."""
    inner = byte_level()
    inner.add_special_tokens(["<sep>", END_OF_TEXT])
    tokenizer = Tokenizer(inner.to_str())
    eos_ids = (tokenizer.id_of(END_OF_TEXT),)
    with open_engine(reciting_model(f"12<sep>345{END_OF_TEXT}67", tokenizer, eos_ids=eos_ids)) as engine:
        yield engine


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "12345"),
        ({"stop": "<sep>"}, "12"),
        ({"stop": "2<sep>3"}, "1"),
        ({"stop": ["2<sep>4", "sep", "<"]}, "12345"),
        ({"stop": "23"}, "1"),
        ({"skip_special_tokens": False}, "12<sep>345"),
        ({"skip_special_tokens": False, "stop": "p>3"}, "12<se"),
        ({"stop": "34", "include_stop_str_in_output": True}, "1234"),
        ({"stop": "<sep>3", "include_stop_str_in_output": True}, "123"),
        ({"stop": ["12", "34"], "min_tokens": 2}, "12"),
        ({"stop": ["12", "34"], "min_tokens": 1}, ""),
    ],
)
def test_stop_strings_and_special_tokens(marking, options, text):
    result = answer(marking, "a", **options)
    assert (result.text, result.finish_reason) == (text, "stop")


def test_stop_token_ids_end_an_answer_even_past_an_ignored_eos(marking):
    seven = marking.model.tokenizer.id_of("7")
    result = answer(marking, "a", stop_token_ids=[seven], ignore_eos=True)
    assert (result.text, result.token_ids[-1], result.finish_reason) == ("123456", seven, "stop")


@pytest.mark.parametrize("lookaheads", [None, always_guess])
@pytest.mark.parametrize("least", [1, 7, 40])
def test_no_end_is_sampled_before_min_tokens(least, lookaheads):
    eos = TOKENIZER.id_of(END_OF_TEXT)
    model = replace(MODEL, defaults=MODEL.defaults.model_copy(update={"eos_ids": (eos,)}))
    options = {"seed": 1, "logit_bias": {eos: 50, 3: 40}, "stop_token_ids": [3]}
    with open_engine(model, lookaheads=lookaheads) as engine:
        *before, last = answer(engine, "hello", min_tokens=least, **options).token_ids
        free = answer(engine, "hello", seed=1, logit_bias={eos: -100, 3: -100}, max_new_tokens=least)
    assert (before, last) == (free.token_ids, eos)


def test_detokenize_may_skip_special_tokens(client):
    body = {"tokens": TOKENIZER.encode(f"a{END_OF_TEXT}b"), "skip_special_tokens": True}
    assert client.post("/detokenize", json=body).json() == {"prompt": "ab"}
