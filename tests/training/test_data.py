"""Text as people save it, and the tokens that it becomes."""

import bz2
import errno
import gzip
import json
import lzma
import os
import tarfile
import threading
import tracemalloc
import unicodedata
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from gptserve_model.errors import TextError
from gptserve_model.storage.files import read_text
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT
from gptserve_model.training.data import cache_entries, texts, tokenizing
from gptserve_model.training.data import corpus as data
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.settings import TrainSettings
from tests.training.fruit import TEXT

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and permissions")
LATIN = "Un café, s\u2019il vous plaît.\n\n  “Déjà?”\n" * 5000  # longer than one piece


def corpus_of(*sources, **options):
    settings = TrainSettings(**{"split": "last"} | options)
    return Corpus(find_sources(sources, settings), settings)


def all_ids(*sources, **options):
    corpus = corpus_of(*sources, **options)
    return corpus.tokenizer, [*corpus.training.tolist(), *corpus.validation.tolist()]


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
        pytest.param("a.txt", b"fine\r\n" * 30_000 + b"caf\xe9\n", "line 30001 is not UTF-8", id="late byte"),
        ("a.txt", b"one\ntwo\0", "line 2 holds NUL"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "\xe9"}', "line 3 is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{', mtime=0), "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"content": "a"}', "line 1 has no text in a field 'text', only 'content'"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 holds half of a surrogate"),
        ("a.json", b'{"content": "a"}\n{"content": "b"}', "line 1 has no text in a field 'text'"),
        ("a.jsonl", b'{"text": null}', "line 1 has null in its field 'text', and not a string"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ["b"]}', "line 2 has a list in its field 'text'"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1 is a list; each line must be one object"),
    ],
)
def test_unusable_text_is_named_with_its_cause(name, content, cause, tmp_path, own_token_cache):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TextError, match=f"{name}.*{cause}"):
        all_ids(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "encoding", "text"),
    [
        (b'{"text": "one"}\n{"text": "two"}\n', None, "one|two"),
        ('\r\n{"text": "one"}\r\n{"text": "two"}'.encode("utf-8-sig"), None, "one|two"),
        ('{"text": "only"}'.encode("utf-16"), "utf-16", "only"),
        (b'{\n"text": "one"\n}', None, '{\n"text": "one"\n}'),
        (b'{"other": 1}\n', None, '{"other": 1}\n'),
        (b"[1, 2]", None, "[1, 2]"),
    ],
)
def test_a_json_file_is_read_as_json_lines_if_it_holds_them(content, encoding, text, tmp_path):
    (tmp_path / "a.JSON").write_bytes(content)
    assert spelled(*all_ids(tmp_path / "a.JSON", encoding=encoding)) == text


def test_too_little_text_for_the_context(text_file):
    with pytest.raises(TextError, match=r"fruit\.txt.*lower --context"):
        corpus_of(text_file).check_size(len(TEXT))


def test_the_last_tenth_is_held_out_up_to_a_cap(text_file, monkeypatch):
    corpus = corpus_of(text_file)
    assert spelled(corpus.tokenizer, corpus.validation.tolist()) == TEXT[len(TEXT) * 9 // 10 :]
    monkeypatch.setattr(data, "MAX_VALIDATION_TOKENS", 100)
    assert len(corpus_of(text_file).validation) == 100


def test_a_pass_reads_each_training_token_once_and_no_other(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 1000))), encoding="utf-8")
    corpus = corpus_of(tmp_path)
    first, second = corpus.windows(0, 2 * 89, 10, seed=0).split(89)
    assert len(set(first[:, 1:].flatten().tolist())) == 890
    assert not torch.equal(first, second)
    assert corpus.windows(0, 5000, 10, seed=0).max() == 899


def test_tokens_are_cached_by_content(text_file, own_token_cache, monkeypatch):
    before = all_ids(text_file)[1]
    with monkeypatch.context() as patch:
        patch.setattr(texts.TextFile, "open", None)
        assert all_ids(text_file)[1] == before
    for extra in range(10):
        text_file.write_text(TEXT + "a" * extra)
        assert len(all_ids(text_file)[1]) == len(before) + extra
    assert len(list(own_token_cache.iterdir())) == cache_entries.CACHED_CORPORA


@pytest.mark.parametrize("split", ["spread", "last"])
def test_memory_does_not_grow_with_the_corpus(split, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_VALIDATION_TOKENS", 1000)
    (tmp_path / "a.txt").write_text("nowhitespace" * 3_000_000)
    tracemalloc.start()
    try:
        corpus_of(tmp_path, split=split)
        assert tracemalloc.get_traced_memory()[1] < 12_000_000
    finally:
        tracemalloc.stop()


PACKERS = pytest.mark.parametrize(("pack", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "XZ")])


@PACKERS
def test_compressed_files_give_the_text_that_they_hold(pack, suffix, tmp_path):
    (tmp_path / f"a.txt.{suffix}").write_bytes(pack.compress(LATIN.encode("cp1252")))
    joined = pack.compress('{"text": "雪"}\n'.encode()) + pack.compress(b'{"text": "two"}\n')
    (tmp_path / f"b.jsonl.{suffix}").write_bytes(joined)
    (tmp_path / f"c.txt.{suffix}").write_bytes(b"unpacked by a browser")
    (tmp_path / f"d.txt.{suffix}").write_bytes(pack.compress(b""))
    (tmp_path / f"e.json.{suffix}").write_bytes(joined)
    assert spelled(*all_ids(tmp_path, encoding="cp1252")) == f"{LATIN}|雪|two|unpacked by a browser"
    assert spelled(*all_ids(tmp_path / f"e.json.{suffix}")) == "雪|two"
    with pytest.raises(TextError, match=r"is compressed with .*; unpack"):
        read_text(tmp_path / f"a.txt.{suffix}")


@PACKERS
def test_a_broken_compressed_file_is_named(pack, suffix, tmp_path):
    whole, path = pack.compress(TEXT.encode()), tmp_path / f"a.txt.{suffix}"
    for content, cause in ((whole[:-9], "cut short"), (whole[:-12] + b"\xff" * 12, "(damaged|cut short)")):
        path.write_bytes(content)
        with pytest.raises(TextError, match=f"a.txt.{suffix} is {cause}"):
            all_ids(tmp_path)


def test_an_archive_is_called_what_it_is(text_file, tmp_path):
    with tarfile.open(tmp_path / "texts.tar.gz", "w:gz") as archive:
        archive.add(text_file, "fruit.txt")
    with pytest.raises(TextError, match=r"texts\.tar\.gz is a tar archive"):
        all_ids(tmp_path / "texts.tar.gz")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", LATIN),
        ("cp1251", "Привет, мир"),
        ("gbk", "春眠不觉晓 处处闻啼鸟"),
        ("iso2022_jp", "古池や 蛙飛び込む"),
        ("utf-16", LATIN),
        ("utf-16-le", LATIN),
    ],
    ids=lambda value: value[:10],
)
def test_an_encoding_does_not_garble_the_utf8_files_beside_it(encoding, text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    (tmp_path / "b.txt").write_bytes(text.encode())
    (tmp_path / "c.txt").write_bytes(b"plain!")
    (tmp_path / "d.jsonl").write_bytes('{"text": "雪"}'.encode("utf-8-sig"))
    assert spelled(*all_ids(tmp_path, encoding=encoding)) == f"{text}|{text}|plain!|雪"


def test_an_encoding_does_not_garble_utf8_that_has_a_stray_byte(tmp_path):
    (tmp_path / "a.txt").write_bytes(LATIN.encode() + b"caf\xe9")
    with pytest.raises(TextError, match=r"a\.txt is UTF-8 but for 1 of its bytes"):
        all_ids(tmp_path, encoding="cp1252")


@posix
def test_linked_folders_are_read_once_and_loops_are_not_followed(tmp_path, caplog):
    for name in ("texts/z/one.txt", "elsewhere/two.txt", "beside.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(Path(name).stem)
    links = {
        "texts/a": "z",
        "texts/m": "../elsewhere",
        "texts/n": "m",
        "texts/up": "..",
        "texts/self": "self",
    }
    for name, target in (links | {"elsewhere/back": "../texts", "texts/gone.txt": "nowhere"}).items():
        (tmp_path / name).symlink_to(target)
    assert spelled(*all_ids(tmp_path / "texts")) == "two|one"
    assert "gone.txt: it is a broken link" in caplog.text


@contextmanager
def piped(content):
    """A path such as a shell gives for <(...)."""
    reading, writing = os.pipe()

    def write():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(content)

    threading.Thread(target=write, daemon=True).start()
    with os.fdopen(reading):
        yield Path(f"/dev/fd/{reading}")


@posix
@pytest.mark.parametrize(
    ("content", "encoding", "text"),
    [
        (LATIN.encode(), None, LATIN),
        (LATIN.encode("cp1252"), "cp1252", LATIN),
        (b'{"text": "one"}\n{"text": "two"}\n', None, "one|two"),
        (b'{"other": 1}\n', None, '{"other": 1}\n'),
        (gzip.compress(b'{"text": "one"}\n{"text": "two"}\n'), None, "one|two"),
    ],
    ids=["text", "Windows-1252", "JSON Lines", "other JSON", "gzip"],
)
def test_piped_text_gives_the_tokens_of_a_file(content, encoding, text):
    for _ in ("tokenized", "cached"):
        with piped(content) as path:
            assert spelled(*all_ids(path, encoding=encoding)) == text


@posix
def test_a_pipe_or_device_with_no_text_is_named_and_not_cached(own_token_cache):
    for content, cause in ((b"", "there is no text"), (b"caf\xe9!", "not UTF-8")):
        with piped(content) as path, pytest.raises(TextError, match=f"{path}.*{cause}"):
            all_ids(path)
    with pytest.raises(TextError, match="/dev/zero is a terminal or a device"):
        all_ids(Path("/dev/zero"))
    assert not list(own_token_cache.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 20 * 2]),
        lambda path: path.write_bytes(path.read_bytes()[:-20] + bytes(20)),
        lambda path: path.write_bytes(b""),
        Path.unlink,
    ],
    ids=["cut", "partly zeroed", "empty", "missing"],
)
def test_a_damaged_cache_is_made_again(damage, text_file, own_token_cache):
    all_ids(text_file)
    for path in list(own_token_cache.glob("*/*")):
        whole = path.read_bytes()
        damage(path)
        assert spelled(*all_ids(text_file)) == TEXT
        assert path.read_bytes() == whole


def test_a_file_that_changes_while_it_is_read_is_not_cached(text_file, monkeypatch):
    by_character = tokenizing.by_character

    def edit_between_passes(*arguments, **options):
        tokenizer_and_ids = by_character(*arguments, **options)
        text_file.write_text(TEXT.upper())
        return tokenizer_and_ids

    with monkeypatch.context() as patch, pytest.raises(TextError, match=r"fruit\.txt changed while"):
        patch.setattr(tokenizing, "by_character", edit_between_passes)
        all_ids(text_file)
    text_file.write_text(TEXT)
    assert spelled(*all_ids(text_file)) == TEXT


def test_text_is_read_when_the_cache_has_no_room(text_file, own_token_cache, monkeypatch):
    full, open_file = [own_token_cache], Path.open

    def open_unless_full(path, mode="r", *arguments, **options):
        if "w" in mode and any(map(path.is_relative_to, full)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_full)
    assert spelled(*all_ids(text_file)) == TEXT
    assert not list(own_token_cache.iterdir())
    full.append(text_file.anchor)
    with pytest.raises(OSError, match=r"cannot write .*corpus: No space left"):
        all_ids(text_file)


@posix
def test_the_cached_tokens_are_private(text_file, own_token_cache):
    (own_token_cache / "from-an-earlier-release").mkdir(parents=True)
    (own_token_cache / "from-an-earlier-release" / "tokens").write_bytes(b"open to all")
    all_ids(text_file)
    cached = [own_token_cache.parent, *own_token_cache.rglob("*")]
    assert len(cached) > 2
    assert [path for path in cached if path.stat().st_mode & 0o077] == []
