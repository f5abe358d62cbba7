"""Tokenizers, and the text that a stream of tokens becomes."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from gptserve.engine.decoding.text_stream import TextStream
from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from tests.support.models import reciting_model
from tests.support.running import answer, open_engine

SENTENCE = "the quick brown fox jumps over the lazy dog , and the fox is quick"
CHARACTERS = Tokenizer.from_characters("abc ")
examples = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def trained(model, pre_tokenizer, decoder, trainer):
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer, inner.decoder = pre_tokenizer, decoder
    inner.train_from_iterator([SENTENCE], trainer)
    return inner


def byte_level():
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    return trained(
        models.BPE(), pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel(), trainer
    )


def sentencepiece_style():
    trainer = trainers.BpeTrainer(vocab_size=45, special_tokens=["<s>", "</s>", "<unk>"], show_progress=False)
    inner = trained(models.BPE(unk_token="<unk>"), pre_tokenizers.Metaspace(), decoders.Metaspace(), trainer)
    specials = [("<s>", 0), ("</s>", 1)]
    inner.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=specials)
    return inner


def word_level():
    return trained(models.WordLevel(), pre_tokenizers.Whitespace(), None, trainers.WordLevelTrainer())


def pieces(tokenizer, prompt, tokens, stops=()):
    stream, parts = TextStream(tokenizer, prompt, stops), []
    for token in tokens:
        parts.append(stream.push(token))
        if stream.stopped:
            break
    return [*parts, stream.flush()]


@pytest.mark.parametrize("make", [byte_level, sentencepiece_style, word_level])
def test_prompt_plus_text_is_the_decoding_of_all_ids(make):
    inner = make()
    tokenizer = Tokenizer(inner.to_str())
    ids = tokenizer.encode(SENTENCE)
    for cut in range(1, len(ids)):
        assert inner.decode(ids[:cut]) + "".join(pieces(tokenizer, ids[:cut], ids[cut:])) == SENTENCE


def test_a_prompt_gets_bos_and_never_eos_padding_or_truncation():
    inner = sentencepiece_style()
    expected = inner.encode(SENTENCE).ids[:-1]
    inner.enable_truncation(4)
    inner.enable_padding(length=100)
    assert Tokenizer(inner.to_str()).encode(SENTENCE) == expected
    assert expected[0] == 0


@pytest.mark.parametrize(
    ("inner", "text", "named"),
    [
        (sentencepiece_style(), "the 雪", r"\\u96ea"),
        (word_level(), "the zebra", "zebra"),
        (tokenizers.Tokenizer(models.BPE({"a": 0}, [])), "aba", "'b'"),
        (byte_level(), "a\ud800", r"\\ud800"),
    ],
)
def test_text_without_a_token_is_refused_by_name(inner, text, named):
    with pytest.raises(TextError, match=named):
        Tokenizer(inner.to_str()).encode(text)


@pytest.mark.parametrize("tokenizer", [CHARACTERS, Tokenizer(byte_level().to_str())])
def test_characters_split_over_tokens_come_out_whole(tokenizer):
    parts = pieces(tokenizer, tokenizer.encode("a"), tokenizer.encode("雪🦊é"))
    assert [part for part in parts if part] == ["雪", "🦊", "é"]
    ids = tokenizer.encode("a🦊")
    assert "".join(pieces(tokenizer, ids[:3], ids[3:])) == "🦊"
    assert "".join(pieces(tokenizer, ids[:1], ids[1:3])) == "\ufffd"


@examples
@given(st.binary())
def test_only_invalid_bytes_are_replaced(data):
    tokens = [CHARACTERS.id_of(f"<0x{byte:02X}>") for byte in data]
    assert "".join(pieces(CHARACTERS, CHARACTERS.encode("a"), tokens)) == data.decode(errors="replace")


@examples
@given(st.text("abé"), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_complete(text, stops):
    heads = (text[:end] for end in range(len(text) + 1))
    head = next((head for head in heads if any(stop in head for stop in stops)), text)
    expected = head[: min((head.find(stop) for stop in stops if stop in head), default=len(head))]
    assert "".join(pieces(CHARACTERS, [0], CHARACTERS.encode(text), stops)) == expected


def test_text_is_held_only_while_it_could_be_a_stop_string():
    assert pieces(CHARACTERS, [0], CHARACTERS.encode("cabab"), ["abc"]) == ["c", "", "", "ab", "", "ab"]


def test_a_stop_string_inside_one_token():
    tokenizer = Tokenizer(byte_level().to_str())
    assert pieces(tokenizer, [0], tokenizer.encode(" quick fox"), ["ic"]) == [" qu", ""]


def test_either_eos_ends_an_answer_unless_it_is_ignored():
    eos, other = CHARACTERS.id_of(END_OF_TEXT), CHARACTERS.id_of("c")
    with open_engine(reciting_model(f"ab{END_OF_TEXT}acb", CHARACTERS, eos_ids=(eos, other))) as engine:
        result = answer(engine, "a")
        assert (result.text, result.token_ids[-1], result.finish_reason) == ("ab", eos, "stop")
        assert answer(engine, "aaaa").text == "a"
        assert answer(engine, "a", ignore_eos=True, max_new_tokens=6).text == "abacb"


def test_tokens_added_to_a_byte_level_tokenizer_come_out_as_written():
    inner = byte_level()
    inner.add_tokens(["Málaga", "čaj", "Ġ²", "new york", "Ġquick"])
    tokenizer = Tokenizer(inner.to_str())
    text = "Málaga čaj Ġ² new york quick é"
    assert "".join(pieces(tokenizer, [0], tokenizer.encode(text))) == text
