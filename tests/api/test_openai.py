"""The OpenAI routes, through the real `openai` package."""

import json
from dataclasses import replace
from functools import partial
from itertools import pairwise

import openai
import pytest
import torch

from gptserve_model.config import GenerationDefaults
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from tests.engine.decoding.test_text import sentencepiece_style
from tests.support.models import logits, random_model, reciting_model
from tests.support.running import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of completions
TOKENIZER = Tokenizer.from_characters("abcdefghijklmnopqrstuvwxyz :\n")
TEMPLATE = """{% for m in messages %}
{% if m.content == 'bad' %}{{ raise_exception('no bad words') }}{% endif %}
{{ m.role }}: {{ m.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
CHAT = GenerationDefaults(chat_template=TEMPLATE, chat_tokens={"eos_token": END_OF_TEXT})
MODEL = replace(random_model(TOKENIZER, vocab_size=len(TOKENIZER.ids)), defaults=CHAT)
HELLO = [{"role": "user", "content": "hello"}]


def sdk_of(client):
    return openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, max_batch=8) as client:
        yield client


@pytest.fixture
def sdk(client):
    return sdk_of(client)


def test_batches_of_prompts_with_several_answers_each(client, sdk):
    options = {"model": "any", "prompt": ["ab", "cde"], "n": 3, "seed": 7, "max_tokens": 20, "user": "me"}
    whole = sdk.completions.create(**options)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert len(set(texts)) == 6
    assert (
        texts[3]
        == client.post("/generate", json={"prompt": "cde", "seed": 7, "max_tokens": 20}).json()["text"]
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 120)
    ids = [TOKENIZER.encode(prompt) for prompt in options["prompt"]]
    assert [choice.text for choice in sdk.completions.create(**options | {"prompt": ids}).choices] == texts

    *chunks, last = sdk.completions.create(**options, stream=True, stream_options={"include_usage": True})
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(c.text for c in choices if c.index == index) for index in range(6)] == texts
    assert sorted(c.index for c in choices if c.finish_reason == "length") == list(range(6))
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize("length", [1, 5, 100])
@pytest.mark.parametrize("extra", [{}, {"top_k": 1, "on_context_full": "stop", "logit_bias": {"3": 9}}])
def test_echo_scores_the_prompt(sdk, length, extra):
    ids = torch.randint(29, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    options = {
        "model": "any",
        "prompt": ids,
        "echo": True,
        "logprobs": 1,
        "temperature": 0,
        "extra_body": extra,
    }
    (choice,) = sdk.completions.create(**options, max_tokens=1).choices
    exact = logits(MODEL, torch.tensor([ids]))[0].log_softmax(-1)
    scores = choice.logprobs
    assert len(scores.tokens) == len(scores.token_logprobs) == len(scores.top_logprobs) == length + 1
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:-1] == pytest.approx(exact[range(length - 1), ids[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
        exact.amax(-1).tolist(), abs=1e-4
    )
    assert choice.text.startswith("".join(scores.tokens[:-1]))
    assert scores.text_offset == list(range(length + 1))
    (chunk,) = sdk.completions.create(**options, max_tokens=0, stream=True)
    assert chunk.choices[0].logprobs.token_logprobs == scores.token_logprobs[:-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_offsets_count_characters_of_the_text(echo, stream):
    options = {"model": "any", "prompt": "é" + END_OF_TEXT + "a", "max_tokens": 6, "logprobs": 0}
    with serving(reciting_model("xxxb雪cd")) as client:
        answer = sdk_of(client).completions.create(**options, echo=echo, stream=stream)
        choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert offsets == [0, 0, 1, 14] * echo + [15, 16, 16, 16, 17, 18]


def test_offsets_leave_out_a_bos_that_was_added_and_a_space_that_was_dropped():
    tokenizer, prompt = Tokenizer(sentencepiece_style().to_str()), "the quick brown fox"
    with serving(random_model(tokenizer, vocab_size=len(tokenizer.ids))) as client:
        options = {"model": "any", "prompt": prompt, "max_tokens": 0, "logprobs": 0, "echo": True}
        scores = sdk_of(client).completions.create(**options).choices[0].logprobs
    assert scores.tokens[0] == "<s>" and scores.tokens[1].startswith(" ")
    parts = [prompt[start:end] for start, end in pairwise([*scores.text_offset, len(prompt)])]
    assert parts == ["", scores.tokens[1][1:], *scores.tokens[2:]]


def test_offsets_follow_the_prompt_as_it_was_typed(sdk):
    options = {"model": "any", "max_tokens": 1, "logprobs": 0, "echo": True}
    offsets = [
        c.logprobs.text_offset for c in sdk.completions.create(prompt=["e\u0301 ok", ""], **options).choices
    ]
    assert offsets == [[0, 0, 2, 3, 4, 5], [0, 0]]


def test_a_prompt_that_ends_inside_a_character():
    model = reciting_model("雪yes")
    options = {"model": "any", "prompt": model.tokenizer.encode("a雪")[:2], "echo": True, "logprobs": 0}
    with serving(model) as client:
        create = partial(sdk_of(client).completions.create, **options)
        (choice,) = create(max_tokens=3).choices
        assert (choice.text, choice.logprobs.text_offset) == ("a雪y", [0, 1, 1, 1, 2])
        assert create(max_tokens=0).choices[0].text == "a\ufffd"
        assert create(echo=False, extra_body={"regex": "yes"}).choices[0].text == "yes"


def test_the_stream_helper_puts_several_chat_answers_together(client, sdk, monkeypatch):
    submit = client.engine.submit
    monkeypatch.setattr(client.engine, "submit", lambda *requests: submit(*requests[::-1]))
    messages = [{"role": "user", "content": "hello " * 30}]  # so long that they take turns
    options = {"model": "any", "messages": messages, "n": 4, "seed": 1, "max_tokens": 5, "logprobs": True}
    options["extra_body"] = {"on_context_full": "slide"}
    with sdk.chat.completions.stream(**options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices
    for one, whole in zip(streamed, sdk.chat.completions.create(**options).choices, strict=True):
        assert (one.message.content, one.logprobs.content) == (whole.message.content, whole.logprobs.content)


def test_a_prompt_is_never_cropped_to_be_scored(sdk):
    with pytest.raises(openai.BadRequestError, match="101 tokens"):
        sdk.completions.create(model="any", prompt="a" * 101, echo=True, logprobs=0)


def test_chat_is_the_templates_prompt(client, sdk):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "x"}, {"role": "user", "content": parts}]
    prompt = f"system: x{END_OF_TEXT}\nuser: a\nb{END_OF_TEXT}\nassistant:"
    native = client.post(
        "/generate", json={"prompt": prompt, "seed": 3, "max_tokens": 30, "logprobs": 2}
    ).json()
    options = {"model": "any", "messages": messages, "seed": 3, "max_completion_tokens": 30}
    (choice,) = sdk.chat.completions.create(**options, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content) == ("assistant", native["text"])
    assert [entry.logprob for entry in choice.logprobs.content] == [e["logprob"] for e in native["logprobs"]]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    assert (
        bytes(b for e in choice.logprobs.content for b in e.bytes or []).decode(errors="replace")
        == native["text"]
    )

    deltas = [chunk.choices[0].delta for chunk in sdk.chat.completions.create(**options, stream=True)]
    assert "".join(delta.content for delta in deltas) == native["text"]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)


def test_chat_with_no_limit_ends_at_the_context(sdk):
    answer = sdk.chat.completions.create(model="any", messages=HELLO)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (MODEL.info.context, "length")


def test_a_template_that_writes_bos_gives_one_bos():
    tokenizer = Tokenizer(sentencepiece_style().to_str())
    chat = GenerationDefaults(
        chat_template="{{ bos_token }}{{ messages[0].content }}", chat_tokens={"bos_token": "<s>"}
    )
    with serving(replace(random_model(tokenizer), defaults=chat)) as client:
        answer = sdk_of(client).chat.completions.create(
            model="any", messages=[{"role": "user", "content": "the"}]
        )
    assert answer.usage.prompt_tokens == len(tokenizer.encode("the"))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template; give it one with --chat-template, or send a prompt"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_is_missing_or_leaves_its_sandbox(template, words):
    model = replace(reciting_model("ab"), defaults=GenerationDefaults(chat_template=template))
    with serving(model) as client, pytest.raises(openai.BadRequestError, match=words):
        sdk_of(client).chat.completions.create(model="any", messages=HELLO)


def test_response_formats(sdk):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}},
    }
    (choice,) = sdk.chat.completions.create(model="any", messages=HELLO, response_format=form).choices
    assert (json.loads(choice.message.content).keys(), choice.finish_reason) == ({"ok"}, "stop")
    loose = sdk.chat.completions.create(model="any", messages=HELLO, response_format={"type": "json_object"})
    assert loose.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("messages", []),
        ("messages", [{"role": "tool", "content": "a"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]),
        ("messages", [{"role": "user", "content": "bad"}]),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tool_choice", "required"),
        ("guided_grammar", "root ::= a"),
        ("chat_template_kwargs", {"messages": []}),
        ("response_format", {"type": "yaml"}),
        ("top_logprobs", 3),
        ("n", 129),
    ],
)
def test_what_would_change_the_answer_and_is_lacking_is_refused(sdk, param, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.chat.completions.create(model="any", messages=HELLO, extra_body={param: value})
    assert refusal.value.param == param


def test_harmless_extras_are_ignored(sdk):
    options = {"model": "any", "messages": HELLO, "seed": 1}
    extras = {"tools": [], "tool_choice": "auto", "store": False, "metadata": {"a": "b"}, "logprobs": False}
    assert (
        sdk.chat.completions.create(**options, **extras).choices
        == sdk.chat.completions.create(**options).choices
    )


def test_models_and_tokens(client, sdk):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("random").id] == ["random"]
    text = f"a 雪{END_OF_TEXT}"
    tokens = client.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == TOKENIZER.encode(text)
    assert client.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert client.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    assert "$ref" not in json.dumps(
        client.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    )


@pytest.mark.network
def test_a_real_chat_model_gets_transformers_prompt():
    import transformers

    from gptserve_model.chat.prompts import ChatPrompts, Conversation
    from gptserve_model.loading import load_model

    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    model = load_model(name)
    theirs = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert ChatPrompts(model.info).encode(Conversation(messages)) == theirs["input_ids"]
    with serving(model) as client:
        (choice,) = (
            sdk_of(client).chat.completions.create(model="any", messages=messages, temperature=0).choices
        )
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
