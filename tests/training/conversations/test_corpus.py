"""What is left out is said, what is held out is unseen, and any model gets a template and a way to stop."""

import stat
from dataclasses import replace

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, processors

from gptserve_model.errors import ChatError, GptserveError, TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.chat_runs import conversation_files, new_for_chat
from gptserve_model.training.data.sources import find_sources, open_sources
from gptserve_model.training.settings import TrainSettings
from tests.support.chats import PLAIN, Family, babbling, prompt_ids
from tests.support.models import random_model
from tests.training.conversations.talks import (
    all_learnt,
    exchanges,
    learnt_texts,
    sums,
    talk,
    tuned,
    turns,
    write,
)

END = "<|im_end|>"
LONG = "z" * 200
LETTERS = "\n !$&,.:?ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def warning_about(caplog, start):
    (message,) = [message for message in caplog.messages if message.startswith(start)]
    return message


def with_defaults(model, **changes):
    return replace(model, defaults=model.defaults.model_copy(update=changes))


def letters_model(letters=LETTERS, special=(), eos=""):
    """A model whose tokenizer has only these letters, as many hand-written ones have."""
    inner = tokenizers.Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens(list(special))
    if "<s>" in special:
        inner.post_processor = processors.TemplateProcessing(
            "<s> $A", None, [("<s>", inner.token_to_id("<s>"))]
        )
    eos_ids = (inner.token_to_id(eos),) if eos else ()
    return random_model(Tokenizer(inner.to_str()), eos_ids, vocab_size=128, context=256)


def test_all_that_is_not_learnt_is_reported_by_line_and_again_from_the_cache(tmp_path, caplog):
    records = [
        talk("a", "one"),
        talk("b", LONG),
        talk("c", "two", "d", LONG),
        talk("e"),
        talk("f", " ", "g", "three"),
        {"messages": turns("", "Welcome.", "h", "four")[1:]},
        talk("i", "five", "j"),
    ]
    starts = [
        "Left out, since even",
        "Only the",
        "Left out, since there",
        "An empty",
        "An answer",
        "The mess",
    ]
    for _ in range(2):
        caplog.clear()
        _, corpus = all_learnt(babbling(PLAIN), tmp_path, records, context=100)
        assert learnt_texts(corpus) == [word + END for word in ("one", "two", "three", "four", "five")]
        for line, start in enumerate(starts, 2):
            assert warning_about(caplog, start).endswith(
                f"1 of 8 conversations: {tmp_path}/talks.jsonl, line {line}."
            )


def test_an_example_may_fill_the_context_exactly(tmp_path):
    records = [talk("a", "b"), talk("a", LONG)]
    longest = all_learnt(babbling(PLAIN), tmp_path, records)[1].longest
    assert len(all_learnt(babbling(PLAIN), tmp_path, records, context=longest)[1].training) == 2
    assert len(all_learnt(babbling(PLAIN), tmp_path, records, context=longest - 1)[1].training) == 1


def test_when_most_are_too_long_the_run_needs_an_explicit_context(tmp_path):
    model = babbling(PLAIN)
    path = write(tmp_path / "a.jsonl", [*sums(2), *(talk(letter, LONG * 5) for letter in "abc")])
    with pytest.raises(TextError, match=r"3 of 5 conversations do not fit in 768 .* give --context 768 to"):
        tuned(model, path)
    assert len(tuned(model, path, context=768)[1].training) == 1
    with pytest.raises(TextError, match=r"5 of 5 conversations do not fit in 8 tokens"):
        tuned(model, path, context=8)
    with pytest.raises(GptserveError, match="more than the model's own 768"):
        tuned(model, path, context=769)


def questions(corpus, conversations):
    return [corpus.tokenizer.decode(exchanges(examples)[0][0]) for examples in conversations]


def test_no_question_is_on_both_sides_of_the_split_whatever_the_order(tmp_path):
    records = [
        talk(f"Question {number}?", answer) for answer in ("Yes.", "No.", "No.") for number in range(60)
    ]
    held_out = []
    for order in (records, records[::-1]):
        _, corpus = tuned(babbling(PLAIN), write(tmp_path / "a.jsonl", order))
        held_out.append(sorted(questions(corpus, corpus.validation)))
        assert not set(held_out[-1]) & set(questions(corpus, corpus.training))
        assert len(held_out[-1]) == 2 * len(set(held_out[-1])) == 12
    assert held_out[0] == held_out[1]


def test_conversations_that_all_open_with_a_greeting_are_split_too(tmp_path):
    records = [talk("Hi", "Hello.", f"And {number}?", f"{number}.") for number in range(10, 50)] * 2
    _, corpus = tuned(babbling(PLAIN), write(tmp_path / "a.jsonl", records))
    assert (len(corpus.training), len(corpus.validation)) == (72, 4)
    assert set(learnt_texts(corpus)) & set(learnt_texts(corpus, corpus.validation)) == {"Hello." + END}


def test_the_last_ones_or_a_file_can_be_held_out_and_their_copies_are_not_learnt(tmp_path):
    records = sums(30)[10:]
    path = write(tmp_path / "a.jsonl", [records[-1], *records])
    held = write(tmp_path / "held.jsonl", records[-2:])
    for options in ({"split": "last"}, {"validation_file": [held]}):
        _, corpus = tuned(babbling(PLAIN), path, **options)
        assert learnt_texts(corpus, corpus.validation) == [f"It is {n}.{END}" for n in (29, 30)]
        assert learnt_texts(corpus) == [f"It is {n}.{END}" for n in range(11, 29)]


def test_a_new_bpe_learns_no_held_out_word_and_every_tokenizer_gets_the_same_split(tmp_path):
    words = [f" {first}{second}x" for first in "bcdfg" for second in "aeiouy"]
    path = write(tmp_path / "a.jsonl", [talk(word, word * (2 + at)) for at, word in enumerate(words)])
    held_out = []
    for tokenizer in ("char", "bpe"):
        settings = TrainSettings(tokenizer=tokenizer, layers=1, width=32, heads=2)
        sources = find_sources([path], settings)
        with open_sources(sources, settings) as opened:
            files = conversation_files(sources, opened, settings)
            _, corpus = new_for_chat(files, settings, "new", torch.device("cpu"))
        held_out.append({text[:4] for text in learnt_texts(corpus, corpus.validation)})
    assert held_out[0] == held_out[1] == {word for word in words if len(corpus.tokenizer.encode(word)) > 1}


def test_two_conversations_are_enough_and_one_is_not(tmp_path):
    _, corpus = tuned(babbling(PLAIN), write(tmp_path / "a.jsonl", sums(2)))
    assert len(corpus.training) == len(corpus.validation) == 1
    with pytest.raises(TextError, match=r"only one distinct conversation.*--validation-file"):
        tuned(babbling(PLAIN), write(tmp_path / "a.jsonl", sums(1) * 3))
    with pytest.raises(TextError, match="no conversation with an answer"):
        tuned(babbling(PLAIN), write(tmp_path / "a.jsonl", [talk("a")]))


def test_the_sample_prompt_is_a_users_message(tmp_path):
    _, corpus = all_learnt(babbling(PLAIN), tmp_path, sums(1), sample_prompt="Well?")
    assert corpus.sample_prompt == prompt_ids(PLAIN, talk("Well?"))
    _, corpus = all_learnt(babbling(PLAIN), tmp_path, sums(1))
    assert corpus.sample_prompt == prompt_ids(PLAIN, talk("Is this one held out?"))


def test_the_cache_is_private_and_survives_damage_and_another_template(tmp_path, own_token_cache):
    path = write(tmp_path / "a.jsonl", sums(4))
    digest = tuned(babbling(PLAIN), path)[1].digest
    (entry,) = own_token_cache.iterdir()
    assert not any(stat.S_IMODE(one.stat().st_mode) & 0o077 for one in [entry, *entry.iterdir()])
    (entry / "has_loss").write_bytes(bytes((entry / "has_loss").stat().st_size))
    assert tuned(babbling(PLAIN), path)[1].digest == digest
    assert tuned(babbling(PLAIN), path, chat_template="Hi. " + PLAIN.template)[1].digest != digest


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"special": ["</s>"], "eos": "</s>"}, "User:\na\n\nAssistant:\nb & c.</s>"),
        ({"special": ["<s>", "</s>"], "eos": "</s>"}, "<s>User:\na\n\nAssistant:\nb & c.</s>"),
        ({"special": ["</s>", *PLAIN.special], "eos": "</s>"}, "User:\na\n\nAssistant:\nb & c.</s>"),
        ({"special": ["<unk>", "<pad>"]}, "User:\na\n\nAssistant:\nb & c.<pad>"),
        ({}, "User:\na\n\nAssistant:\nb & c.$"),
        ({"letters": LETTERS.replace("$", "")}, "User:\na\n\nAssistant:\nb & c.!"),
        ({"letters": LETTERS.replace("U", ""), "eos": "!"}, "user:\na\n\nassistant:\nb & c.!"),
    ],
)
def test_a_base_model_gets_a_template_in_its_own_tokens_and_stops(tmp_path, options, text):
    base = letters_model(**options)
    model, corpus = all_learnt(base, tmp_path, [talk("a", "b & c.")])
    ((example,),) = corpus.training
    assert model.tokenizer.definition == base.tokenizer.definition
    assert model.tokenizer.decode(example.ids.tolist()) == text
    assert model.defaults.eos_ids == (example.ids[-1],)


def test_what_a_small_vocabulary_cannot_do_is_said(tmp_path):
    with pytest.raises(TextError, match=r"talks\.jsonl, line 2: .*no token for '7'"):
        all_learnt(letters_model(), tmp_path, [talk("a", "b"), talk("a", "7")])
    with pytest.raises(TextError, match=r"line 1: an answer holds '!', at which the served model stops"):
        all_learnt(letters_model(eos="!"), tmp_path, [talk("a", "Oh! No.")])
    with pytest.raises(TextError, match=r"line 1: an answer holds '!', at which the served model stops"):
        model = letters_model(special=PLAIN.special, eos="!")
        all_learnt(model, tmp_path, [talk("a", "Oh! No.")], chat_template=PLAIN.template)
    with pytest.raises(ChatError, match="use every sign"):
        all_learnt(letters_model(), tmp_path, [talk("a", LETTERS)])
    with pytest.raises(ChatError, match="--chat-template"):
        all_learnt(letters_model("ACGT", ["</s>"], "</s>"), tmp_path, [talk("A", "C")])


@pytest.mark.parametrize(
    ("template", "learnt", "stops"),
    [
        (PLAIN.template, "b<|im_end|>", ["<|pad|>", END]),
        (PLAIN.template + "{{ '<|pad|>' if not add_generation_prompt }}", "b<|im_end|>", ["<|pad|>", END]),
        (PLAIN.template.replace(END, ""), "b<|pad|>", ["<|pad|>"]),
    ],
    ids=["its own end", "and an EOS at the very end", "no end"],
)
def test_the_end_of_turn_that_is_learnt_is_one_at_which_the_model_stops(tmp_path, template, learnt, stops):
    model = babbling(Family(template))
    model = with_defaults(model, eos_ids=(model.tokenizer.id_of("<|pad|>"),))
    model, corpus = all_learnt(model, tmp_path, [talk("a", "b", "c", "b")])
    assert learnt_texts(corpus) == [learnt] * 2
    assert list(map(model.tokenizer.label, model.defaults.eos_ids)) == stops
