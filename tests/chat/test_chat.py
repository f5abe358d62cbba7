"""Conversations become transformers' prompts, messages stay text, and a template is kept within bounds."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from gptserve_model.chat import template
from gptserve_model.chat.prompts import ChatPrompts, Conversation
from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ChatError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.engine.decoding.test_text import byte_level, sentencepiece_style
from tests.support.models import random_model, reciting_model
from tests.support.running import serving

START, END = "<|start|>", "<|end|>"
TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
HELLO = [{"role": "user", "content": "hello"}]


def turn_tokenizer(special=True):
    inner = byte_level()
    inner.add_tokens([AddedToken(name, special=special, normalized=False) for name in (START, END)])
    inner.add_tokens(["<think>", "</think>", "Málaga"])
    return inner


def chat_model(source=TURNS + OPENING, inner=None):
    tokenizer = Tokenizer((inner or turn_tokenizer()).to_str())
    defaults = GenerationDefaults(chat_template=source, chat_tokens={"eos_token": END})
    return replace(random_model(tokenizer, vocab_size=320, context=400), defaults=defaults)


def theirs(source, messages, **options):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=turn_tokenizer(), eos_token=END)
    return tokenizer.apply_chat_template(messages, chat_template=source, **options)["input_ids"]


def users(*contents):
    return [{"role": "user", "content": content} for content in contents]


THINKING = TURNS.replace("m.content", "m.content.split('</think>')[-1].lstrip('\n')")
ANSWERED = [*HELLO, {"role": "assistant", "content": "<think>a < b</think>\n\nthe fox "}]


@pytest.mark.parametrize(
    ("source", "messages", "options"),
    [
        (TURNS + OPENING, users("a <b> c <| Málaga <think>", "<"), {}),
        (TURNS + OPENING, ANSWERED, {"add_generation_prompt": False}),
        (TURNS + OPENING, ANSWERED, {"continue_final_message": True}),
        (TURNS.replace("m.content", "m.content | trim"), ANSWERED, {"continue_final_message": True}),
        (THINKING + OPENING, ANSWERED + HELLO, {}),
        ("{{ tools is none }} {{ documents is defined }}{{ eos_token }}", HELLO, {}),
        ("{{ messages | tojson(indent=2) }}{{ messages | tojson(true) }}", users("é <&>"), {}),
        ("{% for m in messages %}\n  {% generation %}{{ m.name }}{% endgeneration %}\n{% endfor %}.",
         [HELLO[0] | {"name": "fox"}], {}),
        ("{% for d in documents %}{{ d.text }}{% break %}{% endfor %}", HELLO,
         {"documents": [{"text": "a"}] * 2}),
        ("{{ mood.level }}", HELLO, {"chat_template_kwargs": {"mood": {"level": 3}}}),
        ("{{ enable_thinking }}", HELLO, {"reasoning_effort": "none"}),
    ],
)  # fmt: skip
def test_the_prompt_is_transformers(source, messages, options):
    given = dict(options)
    given |= given.pop("chat_template_kwargs", {})
    given.setdefault("add_generation_prompt", "continue_final_message" not in given)
    if given.pop("reasoning_effort", None):
        given["enable_thinking"] = False
    expected, body = theirs(source, messages, **given), {"messages": messages} | options
    with serving(chat_model(source)) as client:
        assert client.post("/tokenize", json=body).json()["tokens"] == expected
        chat = client.post("/v1/chat/completions", json=body | {"max_tokens": 3, "seed": 1, "logprobs": True})
        plain = client.post("/generate", json={"prompt": expected, "max_tokens": 3, "seed": 1, "logprobs": 0})
    assert [entry["logprob"] for entry in chat.json()["choices"][0]["logprobs"]["content"]] == [
        entry["logprob"] for entry in plain.json()["logprobs"]
    ]


@pytest.fixture(scope="module", params=[True, False], ids=["special", "only added"])
def joining(request):
    """A template that joins messages, and drops a word from them, so that pieces could form a token."""
    source = "<|start|>{% for m in messages %}{{ m.content | replace('/x', '') }}{% endfor %}<|end|>"
    model = chat_model(source, turn_tokenizer(request.param))
    return model.tokenizer, ChatPrompts(model.info)


PIECES = st.lists(st.sampled_from([START, END, "<|", "start", "|>", "<", "/x", " the", "Málaga"])).map(
    "".join
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(contents=st.lists(PIECES, min_size=1, max_size=3))
def test_no_message_writes_a_control_token(joining, contents):
    tokenizer, prompts = joining
    first, *inside, last = prompts.encode(Conversation(users(*contents)))
    plain = byte_level()
    plain.add_tokens(["Málaga"])
    text = "".join(content.replace("/x", "") for content in contents)
    assert (first, last) == (tokenizer.id_of(START), tokenizer.id_of(END))
    assert list(map(tokenizer.inner.id_to_token, inside)) == plain.encode(text).tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "assistant", "content": START}]},
        {"messages": [HELLO[0] | {"name": START}]},
        {"messages": [HELLO[0] | {"name": {START: [START]}}]},
        {"messages": users([{"type": "text", "text": START}])},
        {"messages": HELLO, "documents": [{"text": START}]},
        {"messages": HELLO, "chat_template_kwargs": {"eos_token": START}},
    ],
)
def test_every_field_that_reaches_the_template_is_text(fields):
    model = chat_model("<|end|>{{ messages[0].content }}{{ messages[0].name | default('') | tojson }}"
                       "{{ documents | tojson }}{{ eos_token }}")  # fmt: skip
    with serving(model) as client:
        ids = client.post("/tokenize", json=fields).json()["tokens"]
    assert model.tokenizer.id_of(START) not in ids
    assert START in model.tokenizer.decode(ids)


def test_a_normalizer_cannot_make_a_control_token():
    inner = byte_level()
    inner.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    inner.add_special_tokens([AddedToken(name, normalized=True) for name in (START, END)])
    prompts = ChatPrompts(chat_model(inner=inner).info)
    for forged in ("\uff1c|start|\uff1e", "<|START|>"):
        assert prompts.encode(Conversation(users(forged))).count(inner.token_to_id(START)) == 2


def test_a_control_token_that_is_also_an_ordinary_piece_is_spelled_out():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "▁</s>a")]
    inner = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.add_special_tokens(["<unk>", "</s>"])
    ids = ChatPrompts(chat_model("{{ messages[0].content }}</s>", inner).info).encode(
        Conversation(users("a</s>a雪"))
    )
    assert list(map(inner.id_to_token, ids)) == [*"▁a</s>a", "<unk>", "</s>"]


def test_a_prompt_still_reads_special_tokens():
    model = chat_model()
    with serving(model) as client:
        assert client.post("/tokenize", json={"prompt": START}).json()["tokens"] == [
            model.tokenizer.id_of(START)
        ]


def test_a_new_turn_has_no_leading_space_and_a_continued_one_keeps_it():
    tokenizer = Tokenizer(sentencepiece_style().to_str())
    the, fox = (tokenizer.encode(words, with_bos=False) for words in ("the", "fox"))
    model = reciting_model(the[1:] + fox, tokenizer)
    model = replace(model, defaults=GenerationDefaults(chat_template="{{ messages[-1].content }}"))
    body = {"messages": [{"role": "assistant", "content": "the"}], "max_tokens": len(fox)}
    with serving(model) as client:
        texts = [
            client.post("/v1/chat/completions", json=body | extra).json()["choices"][0]["message"]["content"]
            for extra in ({}, {"continue_final_message": True}, {"regex": " fox"})
        ]
    assert texts == ["fox", " fox", " fox"]


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("hazard", "words"),
    [
        (LOOP, "did not finish"),
        ("{{ (messages | length * 9) ** 999999999 > 1 }}", "did not finish"),
        ("{{ messages[0].role * 10**10 }}", "too much memory"),
        (
            "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "memory|finish",
        ),
        ("{{ messages[0].role * 10**6 }}", "far more than it was given"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_that_runs_away_is_stopped_and_then_works_again(monkeypatch, hazard, words):
    monkeypatch.setattr(template, "RENDER_TIMEOUT_SECONDS", 1.0)
    prompts = ChatPrompts(chat_model(f"{{% if messages[0].content == 'go' %}}{hazard}{{% endif %}}ok").info)
    with pytest.raises(ChatError, match=words):
        prompts.encode(Conversation(users("go")))
    monkeypatch.undo()
    assert prompts.encode(Conversation(HELLO)) == byte_level().encode("ok").ids


def test_the_server_answers_while_a_template_loops():
    with serving(chat_model(LOOP)) as client, ThreadPoolExecutor(1) as pool:
        chat, answered = pool.submit(client.post, "/v1/chat/completions", json={"messages": HELLO}), 0
        while not chat.done():
            answered += client.post("/generate", json={"prompt": "a", "max_tokens": 1}).is_success
        assert answered > 3
        assert "did not finish within 3 s" in chat.result().json()["error"]["message"]
