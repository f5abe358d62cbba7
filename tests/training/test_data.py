"""Text as people save it, and the tokens that it becomes."""

import json
import tracemalloc
import unicodedata

import pytest
import torch

from gptserve_model.errors import TextError
from gptserve_model.tokenizer import END_OF_TEXT
from gptserve_model.training import data, texts
from gptserve_model.training.data import Corpus
from gptserve_model.training.settings import TrainSettings
from tests.training.fruit import TEXT

LATIN = "Un café, s\u2019il vous plaît.\n\n  “Déjà?”\n" * 5000  # longer than one piece


def all_ids(*sources, **options):
    corpus = Corpus(sources, TrainSettings(**options))
    return corpus.tokenizer, [*corpus._training.tolist(), *corpus.validation.tolist()]


def spelled(tokenizer, ids):
    return b"".join(tokenizer.piece(id_) or b"|" for id_ in ids).decode()


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_the_ids_are_the_tokenizers_own(kind, tmp_path):
    text = LATIN + f"雪 🦊 Привет{END_OF_TEXT}" * 50
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    tokenizer, ids = all_ids(tmp_path, tokenizer=kind)
    assert ids == tokenizer.encode(text)
    assert (len(ids) < len(text) / 2) == (kind == "bpe")
    assert spelled(tokenizer, tokenizer.encode("unseen: \u05d0")) == "unseen: \u05d0"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (LATIN.encode("utf-8-sig"), None),
        (LATIN.encode("utf-8-sig"), "UTF8"),
        (LATIN.replace("\n", "\r\n").encode(), None),
        (unicodedata.normalize("NFD", LATIN).encode(), None),
        (LATIN.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (LATIN.encode("cp1252"), "cp1252"),
    ],
    ids=["BOM", "BOM and flag", "CRLF", "NFD", "UTF-16", "Windows-1252"],
)
def test_files_as_people_save_them(content, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    assert spelled(*all_ids(tmp_path, encoding=encoding)) == LATIN


def test_documents_are_separated_by_eos_in_a_fixed_order(tmp_path):
    (tmp_path / "sub").mkdir()
    lines = [json.dumps({"id": 1, "text": "two\r\nlines"}), "", '{"text": ""}', '{"text": "a\u2028b"}']
    (tmp_path / "sub" / "b.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    for name, content in {"a.TXT": "first", "empty.txt": "", "z.md": "# last", "._a.txt": "\0"}.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "mine.log.jsonl").write_text('{"step": 1}')
    assert spelled(*all_ids(tmp_path)) == "first|two\nlines|a\u2028b|# last"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "no text"),
        ("a.txt", b"caf\xe9 au lait", "not UTF-8.*--encoding cp1252"),
        ("a.txt", "café".encode("utf-16"), "not UTF-8.*--encoding utf-16"),
        ("a.txt", "cafe".encode("utf-16-le"), "binary or UTF-16"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"content": "a"}', "line 1 has no text in a field 'text', only 'content'"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 holds half of a surrogate"),
    ],
)
def test_unusable_text_is_named_with_its_cause(name, content, cause, tmp_path, own_token_cache):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TextError, match=f"{name}.*{cause}"):
        all_ids(tmp_path / name)


def test_too_little_text_for_the_context(text_file):
    with pytest.raises(TextError, match=r"fruit\.txt.*lower --context"):
        Corpus([text_file], TrainSettings()).check_size(len(TEXT))


def test_the_last_tenth_is_held_out_up_to_a_cap(text_file, monkeypatch):
    corpus = Corpus([text_file], TrainSettings())
    assert spelled(corpus.tokenizer, corpus.validation.tolist()) == TEXT[len(TEXT) * 9 // 10 :]
    monkeypatch.setattr(data, "MAX_VALIDATION", 100)
    assert len(Corpus([text_file], TrainSettings()).validation) == 100


def test_a_pass_reads_each_training_token_once_and_no_other(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 1000))), encoding="utf-8")
    corpus = Corpus([tmp_path], TrainSettings())
    first, second = corpus.windows(0, 2 * 89, 10, seed=0).split(89)
    assert len(set(first[:, 1:].flatten().tolist())) == 890
    assert not torch.equal(first, second)
    assert corpus.windows(0, 5000, 10, seed=0).max() == 899


def test_tokens_are_cached_by_content(text_file, own_token_cache, monkeypatch):
    before = all_ids(text_file)[1]
    with monkeypatch.context() as patch:
        patch.setattr(texts.Texts, "pieces", None)
        assert all_ids(text_file)[1] == before
    for extra in range(10):
        text_file.write_text(TEXT + "a" * extra)
        assert len(all_ids(text_file)[1]) == len(before) + extra
    assert len(list(own_token_cache.iterdir())) == data.CACHED_CORPORA


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_VALIDATION", 1000)
    (tmp_path / "a.txt").write_text("nowhitespace" * 3_000_000)
    tracemalloc.start()
    try:
        Corpus([tmp_path], TrainSettings())
        assert tracemalloc.get_traced_memory()[1] < 12_000_000
    finally:
        tracemalloc.stop()
