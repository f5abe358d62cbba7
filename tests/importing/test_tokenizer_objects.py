import io
import pickle
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import sentencepiece
import tiktoken
import tokenizers
import torch

from gptserve_model.errors import ModelError
from gptserve_model.importing.tokenizer_objects.reading import vocabulary_of

TEXT = (
    "the tide is low and the boats lie on the sand, 12345 of them.\nthen the tide turns  \nand they float. "
)
CHARACTERS = sorted(set(TEXT))
STOI = {character: id_ for id_, character in enumerate(CHARACTERS)}
WORDS = sorted(set(TEXT.split()))
# Like the patterns of recent encodings, it has possessive repeats and an end of text.
PATTERN = r"[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++|\s++$|\s*[\r\n]|\s+(?!\S)|\s"


def encode(text):
    return [STOI[character] for character in text]


def decode(ids):
    return "".join(CHARACTERS[id_] for id_ in ids)


class WithTensors:
    def encode(self, text):
        return torch.tensor([encode(text)])

    def decode(self, ids):
        return decode(ids.tolist())


@cache
def encoding():
    """Its ranks come from joining the commonest pair again and again."""
    ranks, parts = {bytes([byte]): byte for byte in range(256)}, [bytes([byte]) for byte in TEXT.encode()]
    for token in (b"34", b"12", b"  "):
        ranks[token] = len(ranks)
    for _ in range(30):
        (((left, right), _),) = Counter(pairwise(parts)).most_common(1)
        ranks.setdefault(left + right, len(ranks))
        joined = []
        for part in parts:
            joined[-1:] = [left + right] if joined[-1:] == [left] and part == right else [*joined[-1:], part]
        parts = joined
    special = {"<|endoftext|>": len(ranks) + 2}
    return tiktoken.Encoding("mine", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


@cache
def trained():
    """It has no decoder, as a script that only trains often leaves it."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=280, special_tokens=["<end>"], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    inner.train_from_iterator([TEXT], trainer)
    return inner


def assert_reads_as(given, rows, expected, text=TEXT):
    tokenizer = vocabulary_of(given, rows).tokenizer
    assert tokenizer.encode(text) == expected
    assert tokenizer.decode(expected) == text


@pytest.mark.parametrize(
    "given",
    [CHARACTERS, "".join(CHARACTERS), STOI, dict(enumerate(CHARACTERS)), (encode, decode), WithTensors()],
)
@pytest.mark.parametrize("rows", [len(CHARACTERS), 64])
def test_characters_in_any_form(given, rows):
    assert_reads_as(given, rows, encode(TEXT))


def test_a_file_by_its_path_or_its_name(tmp_path):
    path = tmp_path / "meta.pkl"
    path.write_bytes(pickle.dumps({"stoi": STOI}))
    for given in (path, str(path)):
        assert_reads_as(given, len(STOI), encode(TEXT))


def test_functions_for_words_and_for_bytes():
    words = (lambda text: list(map(WORDS.index, text.split())), lambda ids: " ".join(WORDS[i] for i in ids))
    assert_reads_as(words, len(WORDS), words[0]("boats float. the sand,"), "boats float. the sand,")
    utf8 = (lambda text: list(text.encode()), lambda ids: bytes(ids).decode(errors="replace"))
    assert_reads_as(utf8, 256, list("né 雪".encode()), "né 雪")


def test_a_tiktoken_encoding_alone_or_behind_functions():
    theirs, text = encoding(), f"{TEXT}1234 雪"
    functions = (lambda text: theirs.encode(text, allowed_special="all"), lambda ids: theirs.decode(ids))
    for given in (theirs, functions, (theirs.encode, theirs.decode)):
        assert_reads_as(given, theirs.n_vocab, theirs.encode(text), text)
    assert vocabulary_of(theirs, theirs.n_vocab).defaults.eos_ids == (theirs.eot_token,)


def test_a_tokenizers_object_with_no_decoder():
    assert_reads_as(trained(), 280, trained().encode(TEXT).ids)
    assert trained().decoder is None


def test_a_transformers_tokenizer_brings_its_eos_and_its_template():
    from transformers import PreTrainedTokenizerFast

    inner = tokenizers.Tokenizer.from_str(trained().to_str())
    inner.decoder = tokenizers.decoders.ByteLevel()
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template="{{ eos_token }}"
    )
    assert_reads_as(theirs, 280, theirs.encode(TEXT))
    defaults = vocabulary_of(theirs, 280).defaults
    assert (defaults.eos_ids, defaults.chat_template) == ((0,), "{{ eos_token }}")
    assert defaults.chat_tokens == {"eos_token": "<end>"}


def test_a_sentencepiece_processor():
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]), model_writer=file, vocab_size=40, model_type="bpe", minloglevel=3
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    assert_reads_as(theirs, 40, theirs.encode("the boats float"), "the boats float")
    assert vocabulary_of(theirs, 40).defaults.eos_ids == (theirs.eos_id(),)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (set(CHARACTERS), "a set is not a tokenizer"),
        ([*CHARACTERS[1:], "a"], "distinct strings"),
        (CHARACTERS[:5], "has 5 tokens"),
        ([*CHARACTERS, "é"], "it is another's"),
        ((lambda text: encode(text)[::-1], decode), "cannot be read from encode and decode"),
        ((decode, encode), "cannot be read from encode and decode"),
        ("no-such-file.json", "no-such-file.json"),
    ],
)
def test_what_cannot_be_trusted_is_refused(given, message):
    with pytest.raises(ModelError, match=message):
        vocabulary_of(given, len(CHARACTERS))
