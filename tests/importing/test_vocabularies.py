"""Tokenizers, from wherever the author kept them."""

import json
import pickle
import string

import pytest
import sentencepiece
import tokenizers

from gptserve.engine.decoding.text_stream import TextStream
from gptserve_model.errors import ModelError, TextError
from gptserve_model.importing.vocabularies import from_tokens, from_training_text, open_vocabulary
from tests.importing.checking import assert_same_model, imported, save_reference
from tests.importing.homemade import CONTEXT, VOCABULARY, Homemade

CHARS = sorted("\n é" + string.ascii_letters[:50])
STOI = {char: id_ for id_, char in enumerate(CHARS)}
ITOS = dict(enumerate(CHARS))
SAMPLE = "Café au\nlait"
SAMPLE_IDS = [STOI[char] for char in SAMPLE]


def text_of(tokenizer, ids):
    stream = TextStream(tokenizer, [], [])
    return "".join(map(stream.push, ids))


@pytest.mark.parametrize(
    "content", [CHARS, STOI, ITOS, {"stoi": STOI, "size": 53}, {"word2id": STOI, "id2word": ITOS}]
)
@pytest.mark.parametrize("suffix", [".JSON", ".pkl"])
def test_vocabulary_files(content, suffix, tmp_path):
    path = tmp_path / f"vocabulary{suffix}"
    path.write_bytes(json.dumps(content).encode("utf-8-sig") if suffix == ".JSON" else pickle.dumps(content))
    tokenizer = open_vocabulary(str(path)).tokenizer
    assert tokenizer.encode(SAMPLE) == SAMPLE_IDS
    assert text_of(tokenizer, SAMPLE_IDS) == SAMPLE


@pytest.mark.parametrize(
    "extra", [{"chars": "".join(CHARS)}, {"meta": {"itos": ITOS}}, {"char_to_idx": STOI}]
)
def test_a_vocabulary_in_the_checkpoint(extra, tmp_path):
    theirs = Homemade()
    settings = {"reference": save_reference(tmp_path, theirs), "tokenizer": None}
    assert (
        imported(tmp_path, {"model": theirs.state, **extra}, **settings).tokenizer.encode(SAMPLE)
        == SAMPLE_IDS
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("authors_encoding", ["utf-8", "utf-8-sig"])
def test_chars_are_read_as_the_authors_open_read_them(encoding, authors_encoding, tmp_path):
    path = tmp_path / "input.txt"
    path.write_bytes("b🦊\r\na\ré".encode(encoding))
    chars = sorted(set(path.read_text(encoding=authors_encoding)))
    assert from_training_text(path, len(chars)).encode("".join(chars)) == list(range(len(chars)))


def test_a_tokenizer_of_the_wrong_size_is_refused(tmp_path):
    for name, chars in (("fewer", CHARS[1:]), ("more", [*CHARS, "!"])):
        (tmp_path / f"{name}.txt").write_text("".join(chars), encoding="utf-8")
        with pytest.raises(ModelError, match=f"{len(chars)} distinct characters and the embedding has 53"):
            imported(tmp_path, Homemade().state, chars=tmp_path / f"{name}.txt", tokenizer=None)
        (tmp_path / f"{name}.json").write_text(json.dumps(chars))
        with pytest.raises(ModelError, match=f"{len(chars)} tokens and the embedding has 53"):
            imported(tmp_path, Homemade().state, tokenizer=tmp_path / f"{name}.json")
    with pytest.raises(ModelError, match="--chars TRAINING_TEXT"):
        imported(tmp_path, Homemade().state, tokenizer=None)


def test_word_lists(tmp_path):
    (tmp_path / "words.txt").write_bytes(b"<unk>\r\n<EOS>\r\nthe\r\ncat\r\ndon't\r\n,\r\n")
    tokenizer = open_vocabulary(str(tmp_path / "words.txt")).tokenizer
    assert tokenizer.encode("the cat, don't") == [2, 3, 5, 4]
    assert text_of(tokenizer, [2, 3, 1]) == "the cat"
    with pytest.raises(TextError, match="dog"):
        tokenizer.encode("the dog")
    assert from_tokens({0: "cat,", 1: "the", 2: ","}).encode("the cat,") == [1, 0]
    with pytest.raises(ModelError, match="word pieces"):
        from_tokens({0: "the", 1: "Ġcat"})


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
@pytest.mark.parametrize("like_llama", [False, True])
def test_sentencepiece_models(kind, like_llama, tmp_path):
    lines = [" ".join(line.split()) for line in pickle.__doc__.splitlines() + json.__doc__.splitlines()]
    options = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=str(tmp_path / "sp"), model_type=kind, vocab_size=500,
        hard_vocab_limit=False, character_coverage=1.0, minloglevel=2, **options if like_llama else {},
    )  # fmt: skip
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "sp.model"))
    ours = open_vocabulary(str(tmp_path / "sp.model")).tokenizer
    for text in [
        "Create portable objects",
        " the  string data ",
        "a 雪 object" if like_llama else "\ufb01le",
    ]:
        assert ours.encode(text) == theirs.encode(text)
        assert text_of(ours, theirs.encode(text)) == theirs.decode(theirs.encode(text))


def test_nanogpts_checkpoint_needs_no_flags(tmp_path):
    theirs = Homemade(tied=True)
    state = {f"_orig_mod.transformer.{name}": tensor for name, tensor in theirs.state.items()}
    state["_orig_mod.transformer.wpe.weight"] = state.pop("_orig_mod.transformer.wpe")[0]
    sizes = {"n_layer": 2, "n_head": 3, "n_embd": 48, "block_size": CONTEXT, "vocab_size": VOCABULARY}
    saved = {"model": state, "model_args": sizes | {"bias": False}, "config": {"dataset": "mine"}}
    (tmp_path / "data" / "mine").mkdir(parents=True)
    (tmp_path / "data" / "mine" / "meta.pkl").write_bytes(pickle.dumps({"stoi": STOI, "itos": ITOS}))
    (tmp_path / "out").mkdir()
    ours = imported(tmp_path / "out", saved, tokenizer=None)
    assert_same_model(ours, theirs)
    assert ours.tokenizer.encode(SAMPLE) == SAMPLE_IDS


def byte_level_bpe():
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(
        [json.__doc__], 300, special_tokens=["<|endoftext|>", "<|done|>"], show_progress=False
    )
    return theirs


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
def test_the_end_token_and_template_beside_a_tokenizer_are_kept(given, tmp_path):
    byte_level_bpe().save(str(tmp_path / "tokenizer.json"))
    settings = {"eos_token": "<|done|>", "chat_template": "{{ messages[0].content }}{{ eos_token }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    defaults = open_vocabulary(str(tmp_path / given)).defaults
    assert (defaults.eos_ids[0], defaults.chat_template) == (1, settings["chat_template"])


@pytest.mark.parametrize("given", ["", "vocab.json"])
def test_a_vocabulary_with_its_merges(given, tmp_path):
    theirs = byte_level_bpe()
    theirs.save_model(str(tmp_path))
    assert open_vocabulary(str(tmp_path / given)).tokenizer.encode(SAMPLE) == theirs.encode(SAMPLE).ids


def test_a_byte_level_tokenizer_that_was_saved_with_no_decoder(tmp_path):
    definition = json.loads(byte_level_bpe().to_str()) | {"decoder": None}
    (tmp_path / "mine.json").write_text(json.dumps(definition))
    tokenizer = open_vocabulary(str(tmp_path / "mine.json")).tokenizer
    assert text_of(tokenizer, tokenizer.encode(SAMPLE)) == SAMPLE


BYTE_TOKENS = dict(enumerate([*(bytes([byte]) for byte in range(256)), b"ai", b"\xc3\xa9", b"lai", b"u\n"]))
RANKS = {token: id_ for id_, token in BYTE_TOKENS.items()}


@pytest.mark.parametrize(
    ("content", "middle"),
    [
        (BYTE_TOKENS, [259]),
        ({"vocab": BYTE_TOKENS, "merges": {(97, 105): 256}}, [259]),
        ({"mergeable_ranks": RANKS, "pat_str": r"\S+|\s"}, [*b"u\n"]),
    ],
)
def test_a_pickle_of_tokens_that_are_bytes(content, middle, tmp_path):
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps(content))
    tokenizer = open_vocabulary(str(tmp_path / "vocab.pkl")).tokenizer
    assert tokenizer.encode(SAMPLE) == [*b"Caf", 257, *b" a", *middle, 258, *b"t"]
    assert text_of(tokenizer, tokenizer.encode(SAMPLE)) == SAMPLE


@pytest.mark.network
def test_gpt2_is_tiktokens_vocabulary():
    assert open_vocabulary("gpt2").tokenizer.encode("Hello world") == [15496, 995]
