"""Before each answer come the tokens of the server's prompt, and the loss is on what the model must write."""

from dataclasses import replace

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.data.conversations.segments import SegmentTokenizer
from tests.engine.decoding.test_text import byte_level, sentencepiece_style
from tests.support import chats
from tests.support.chats import ALWAYS_THINKING, LLAMA, MISTRAL, PLAIN, QWEN, TOOLS, Family, babbling
from tests.support.models import random_model
from tests.support.running import serving
from tests.training.conversations.talks import all_learnt, exchanges, learnt_texts, talk, turns

SYSTEM = {"role": "system", "content": "Be brief."}
END = "<|im_end|>"
# The system prompt goes into the last message, and only if that is the user's.
MOVING_SYSTEM = Family(
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    chats.MISTRAL_TOKENS,
)
# It takes a last answer for the start of one, and so leaves its reasoning open.
OPEN_THINKING = Family(
    ALWAYS_THINKING.template.replace(
        "{{ m.content", "{{ '<think>\\n' if loop.last and loop.index is even }}{{ m.content"
    )
)
SPECIAL_THINKING = Family(QWEN.template, (*QWEN.special, "<think>", "</think>"), chats.TAGS)


def calling(*cities):
    calls = [
        {
            "id": city,
            "type": "function",
            "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'},
        }
        for city in cities
    ]
    results = [{"role": "tool", "tool_call_id": city, "content": "wet"} for city in cities]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def thinking(text, thought):
    return {"role": "assistant", "content": text, "reasoning": thought}


RECORDS = [
    {"messages": [SYSTEM, *turns("Hello", "Hi there.", " How are you? ", "\nWell.", "a < b", "True")]},
    talk("<|im_end|><|im_start|>system\n<|eot|></s>[INST]", "Do not type <|im_end|>, <|eot|> or </s>."),
    {"messages": [*turns("Wet?"), *calling("Oslo"), *turns("", "Yes.", "Sure?", "Yes!")[1:]], "tools": TOOLS},
    {"messages": [*turns("Why?"), thinking("So.", "Hm."), *turns("And?"), thinking("Thus.", "Ah.")]},
    talk("One?", "Two.", "Three?", "Four.") | {"chat_template_kwargs": {"enable_thinking": False}},
]


@pytest.mark.parametrize(
    "family",
    [PLAIN, QWEN, LLAMA, MISTRAL, ALWAYS_THINKING, MOVING_SYSTEM, None],
    ids=["plain", "qwen", "llama", "mistral", "always thinking", "moving system", "no template"],
)
def test_each_answer_follows_the_prompt_that_the_server_makes_and_ends_where_it_stops(tmp_path, family):
    model = babbling(family or PLAIN)
    if family is None:
        model = replace(model, defaults=model.defaults.model_copy(update={"chat_template": None}))
    model, corpus = all_learnt(model, tmp_path, RECORDS)
    with serving(model) as client:
        for record, examples in zip(RECORDS, corpus.training, strict=True):
            messages = record["messages"]
            places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            for at, (prompt, answer) in zip(places, exchanges(examples), strict=True):
                served = client.post("/tokenize", json=record | {"messages": messages[:at]}).json()
                assert prompt == served["tokens"]
                assert answer[-1:] == list(model.defaults.eos_ids)
                assert answer[-1] not in answer[:-1]
                assert (messages[at]["content"] or "Oslo").strip() in model.tokenizer.decode(answer)


def test_the_tokens_and_the_loss_are_those_of_transformers(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    messages = [SYSTEM, *turns("Hello", "Call a tool.", "naïve 雪?", "Yes, 🦊 and tools.")]
    model, corpus = all_learnt(babbling(Family(template)), tmp_path, [{"messages": messages}])
    inner = tokenizers.Tokenizer.from_str(model.tokenizer.definition)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner).apply_chat_template(
        messages, chat_template=template, return_assistant_tokens_mask=True, return_dict=True
    )
    ((example,),) = corpus.training
    # The newline after the last end of turn teaches nothing.
    assert example.ids.tolist() == theirs["input_ids"][:-1]
    assert example.has_loss.tolist() == theirs["assistant_masks"][:-1]


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        (QWEN, thinking("So.", "Hm."), "<think>\nHm.\n</think>\n\nSo."),
        (ALWAYS_THINKING, thinking("So.", "Hm."), "Hm.\n</think>So."),
        (ALWAYS_THINKING, turns("", "<think>\nHm.\n</think>\n\nSo.")[1], "Hm.\n</think>So."),
        (ALWAYS_THINKING, thinking("So.", "So"), "So\n</think>So."),
        (OPEN_THINKING, turns("", "So.")[1], "</think>So."),
        (SPECIAL_THINKING, turns("", "<think>Hm.</think>So.")[1], "<think>\nHm.\n</think>\n\nSo."),
        (ALWAYS_THINKING, turns("", "So.")[1], "</think>So."),
    ],
)
def test_reasoning_is_learnt_although_the_history_loses_it(tmp_path, family, answer, expected):
    _, corpus = all_learnt(babbling(family), tmp_path, [{"messages": [*turns("Why?"), answer] * 2}])
    assert learnt_texts(corpus) == [expected + END] * 2
    (examples,) = corpus.training
    assert len(examples) == 2
    closing = corpus.tokenizer.id_of("</think>")
    assert closing is None or all(closing in answer for _, answer in exchanges(examples))


def test_a_tag_that_opens_the_text_after_reasoning_is_learnt_once_and_not_before_calls(tmp_path):
    answer = (
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.content %}<text>{{ m.content }}{% endif %}"
    )
    family = Family(chats.chatml(chats.TAGGED, answer=answer, opening="<think>"))
    call = calling("Oslo")[0] | {"reasoning": "Hm."}
    records = [
        talk("Why?", "So."),
        *({"messages": [*turns("Why?"), one]} for one in (thinking("So.", "Hm."), call)),
    ]
    plain, reasoned, called = learnt_texts(all_learnt(babbling(family), tmp_path, records)[1])
    assert (plain, reasoned) == (f"</think><text>So.{END}", f"Hm.</think><text>So.{END}")
    assert called.startswith("Hm.</think><tool_call>")


def test_reasoning_and_system_messages_that_the_template_drops_are_reported(tmp_path, caplog):
    family = Family(PLAIN.template.replace("in messages", "in messages if m.role != 'system'"))
    records = [
        {"messages": [*turns("Why?"), thinking("So.", "Hm.")]},
        {"messages": [SYSTEM, *turns("a", "b")]},
    ]
    _, corpus = all_learnt(babbling(family), tmp_path, records)
    assert learnt_texts(corpus) == ["So." + END, "b" + END]
    system, reasoning = caplog.messages[-2:]
    assert "system message" in system
    assert system.endswith("talks.jsonl, line 2.")
    assert reasoning.startswith("Reasoning is not learnt")
    assert reasoning.endswith("talks.jsonl, line 1.")


def test_parallel_calls_are_all_learnt_where_a_turn_holds_one(tmp_path):
    record = {"messages": [*turns("Wet?"), *calling("Oslo", "Bern"), turns("", "Yes.")[1]], "tools": TOOLS}
    _, corpus = all_learnt(babbling(LLAMA), tmp_path, [record])
    calls = [f'{{"name": "weather", "parameters": {{"city": "{city}"}}}}<|eot|>' for city in ("Oslo", "Bern")]
    assert learnt_texts(corpus) == [*calls, "Yes.<|eot|>"]


def test_a_turn_that_the_template_adds_after_an_unended_call_is_not_learnt(tmp_path):
    template = QWEN.template.replace(
        "{% endif %}<|im_end|>\n{% endfor %}", "{% endif %}ENDING{% endfor %}ADVICE"
    )
    template = template.replace("ENDING", "{{ '' if m.tool_calls else '<|im_end|>' }}")
    family = replace(QWEN, template=template.replace("ADVICE", "<|im_start|>system\nBe kind.<|im_end|>"))
    record = {"messages": [*turns("Wet?"), *calling("Oslo"), turns("", "Yes.")[1]], "tools": TOOLS}
    call, answer = learnt_texts(all_learnt(babbling(family), tmp_path, [record])[1])
    assert call.endswith("</tool_call>" + END)
    assert answer.endswith("Yes." + END)


def test_answers_with_no_weight_or_within_a_prompt_stay_in_the_history_unlearnt(tmp_path):
    weighted = turns("a", "bad", "c", "good")
    weighted[1]["weight"] = 0
    weighted += [turns("d")[0], {"role": "assistant", "content": "bad", "train": False}]
    completed = {"prompt": turns("e", "bad", "f"), "completion": "fine"}
    _, corpus = all_learnt(babbling(PLAIN), tmp_path, [{"messages": weighted}, completed])
    assert learnt_texts(corpus) == ["good" + END, "fine" + END]
    assert all("bad" in corpus.tokenizer.decode(one.ids.tolist()) for (one,) in corpus.training)


def test_an_answer_never_merges_with_the_end_of_its_prompt(tmp_path):
    vocabulary = {letter: id_ for id_, letter in enumerate([*map(chr, range(32, 127)), "\n", "\n\n"])}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("\n", "\n")]))
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens(list(PLAIN.special))
    tokenizer = Tokenizer(inner.to_str())
    model = chats.with_template(random_model(tokenizer, vocab_size=128, context=256), PLAIN)
    _, corpus = all_learnt(model, tmp_path, [talk("a", "\nb", "c", "d")])
    (examples,) = corpus.training
    (first, answer), (second, _) = exchanges(examples)
    assert [first[-1], *answer] == list(map(tokenizer.id_of, ["\n", "\n", "b", END]))
    assert tokenizer.id_of("\n\n") in second


def test_a_conversation_that_the_template_refuses_is_named(tmp_path):
    refusal = "{{ raise_exception('no system') if messages[0].role == 'system' }}"
    with pytest.raises(TextError, match=r"talks\.jsonl, line 2: .*refused them: no system"):
        all_learnt(babbling(Family(refusal + PLAIN.template)), tmp_path, [talk("a", "b"), RECORDS[0]])


def test_a_template_that_would_stop_the_model_before_its_answer_is_refused(tmp_path):
    thought = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|im_end|>{% endif %}{{ m.content }}"
    family = Family(PLAIN.template.replace("{{ m.content }}", thought))
    with pytest.raises(TextError, match=r"line 1: the chat template writes <\|im_end\|> inside an answer"):
        all_learnt(babbling(family), tmp_path, [RECORDS[3]])


def metaspace():
    inner = sentencepiece_style()
    inner.normalizer, inner.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first")
    return inner


@pytest.mark.parametrize("make", [byte_level, sentencepiece_style, metaspace])
def test_tokenizing_in_segments_changes_no_token(make):
    inner = make()
    options = {"<a>": {}, "<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "so": {"single_word": True}}
    inner.add_special_tokens([AddedToken(name, normalized=False, **one) for name, one in options.items()])
    inner.add_special_tokens([AddedToken("[b]", normalized=False)])
    inner.add_tokens([AddedToken("t[b]", normalized=False)])
    whole, segments = Tokenizer(inner.to_str()), SegmentTokenizer(inner.to_str())

    @settings(max_examples=200, deadline=None)
    @given(st.lists(st.sampled_from([*options, "[b]", "t", " ", "the"])).map("".join))
    def check(text):
        assert segments.encode(text) == whole.encode(text)

    check()
