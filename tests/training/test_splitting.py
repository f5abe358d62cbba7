"""Which text is held out, and that none of it is trained on."""

import json
import logging
import random
import unicodedata

import pytest

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT
from gptserve_model.training.data import corpus as data
from gptserve_model.training.data import holding_out, texts
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.data.splitting import content_digest, split_documents
from gptserve_model.training.settings import TrainSettings


def paragraphs(count, name="p"):
    """Each is different, and begins with its name and number."""
    rng = random.Random(name)
    words = ["".join(rng.choices("abcdéfghij", k=rng.randint(2, 7))) for _ in range(300)]
    return [
        f"{name}{number} " + ".\n".join(" ".join(rng.choices(words, k=7)) for _ in range(2)) + "."
        for number in range(count)
    ]


def write(path, text):
    path.write_bytes(text.encode())
    return path


def write_lines(path, documents):
    return write(path, "".join(json.dumps({"text": text}) + "\n" for text in documents))


def corpus_of(*paths, **options):
    settings = TrainSettings(**options)
    return Corpus(find_sources(paths, settings), settings)


def sides(*paths, **options):
    """The text that is trained on, and the text that is held out."""
    corpus = corpus_of(*paths, **options)
    return [corpus.tokenizer.decode(ids.tolist()) for ids in (corpus.training, corpus.validation)]


def names_in(text):
    return [word for word in text.replace(END_OF_TEXT, " ").lower().split() if word[-1].isdigit()]


def test_one_long_file_gives_whole_paragraphs_from_all_through_it(tmp_path):
    written = [text + "\n\n" for text in paragraphs(4000)]
    training, validation = sides(write(tmp_path / "a.txt", "".join(written)))
    held_out = {int(name[1:]) for name in names_in(validation)}
    assert validation == "".join(text for number, text in enumerate(written) if number in held_out)
    assert training == "".join(text for number, text in enumerate(written) if number not in held_out)
    assert 380 < len(held_out) < 420
    assert {number // 800 for number in held_out} == set(range(5))


@pytest.mark.parametrize("joint", [" ", ""], ids=["words", "no spaces"])
def test_a_file_with_no_lines_is_cut_between_words_or_else_characters(joint, tmp_path):
    rng = random.Random(0)
    words = [chr(0x4E00 + number) * 2 for number in rng.sample(range(6000), 6000)]
    training, validation = sides(write(tmp_path / "a.txt", joint.join(words)))
    assert sorted(training + validation) == sorted(joint.join(words))
    assert 0.08 < len(validation) / len(training + validation) < 0.12
    assert validation not in joint.join(words)
    assert not joint or sorted(training.split() + validation.split()) == sorted(words)


def test_unequal_files_are_each_held_out_in_proportion(tmp_path):
    for name, count in {"x": 3000, "y": 900, "z": 3}.items():
        write(tmp_path / f"{name}.txt", "\n\n".join(paragraphs(count, name)))
    training, validation = sides(tmp_path)
    held_out = [name[0] for name in names_in(validation)]
    assert 200 < held_out.count("x") < 400 and 30 < held_out.count("y") < 180
    assert training.count(END_OF_TEXT) == 2


@pytest.mark.parametrize("form", ["jsonl", "spelled out"])
def test_documents_stay_whole_and_their_copies_are_dropped(form, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    originals = paragraphs(300)
    copies = [unicodedata.normalize("NFD", f" P{text[1:]}\n".replace(" ", "\t ")) for text in originals]
    if form == "jsonl":
        path = write_lines(tmp_path / "a.jsonl", originals + copies)
    else:
        path = write(tmp_path / "a.txt", END_OF_TEXT.join(originals + copies))
    for _ in ("tokenized", "cached"):
        caplog.clear()
        training, validation = sides(path)
        held_out = validation.split(END_OF_TEXT)
        assert set(held_out) < set(originals) and 27 <= len(held_out) <= 33
        assert sorted(names_in(training) + 2 * names_in(validation)) == sorted(
            2 * names_in(" ".join(originals))
        )
        assert f"bytes in {len(held_out)} documents" in caplog.text


@pytest.mark.parametrize("joint", ["\n\n", "\n", " "], ids=["paragraphs", "lines", "one line"])
def test_a_reformatted_copy_of_a_long_file_is_cut_alike(joint, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "LINES_CHARACTERS", 5000)
    text = joint.join(part.replace("\n", joint[0]) for part in paragraphs(1000))
    write(tmp_path / "a.txt", text)
    write(tmp_path / "b.txt", "\n\n" + text.replace("p", "P").replace(" ", "  ").replace("\n", " \r\n    "))
    training, validation = map(names_in, sides(tmp_path))
    assert 80 < len(validation) < 120
    assert not set(training) & set(validation)


def test_a_copy_with_another_beginning_is_soon_cut_alike(tmp_path):
    written = paragraphs(2000)
    write(tmp_path / "a.txt", "\n\n".join(written))
    write(tmp_path / "b.txt", "\n\n".join(paragraphs(7, "q") + written))
    training, validation = map(names_in, sides(tmp_path))
    assert all(int(name[1:]) < 100 for name in set(training) & set(validation))


@pytest.mark.parametrize("large", [False, True])
def test_the_split_depends_on_neither_order_nor_seed_nor_tokenizer(large, tmp_path, monkeypatch):
    if large:
        for name, value in {"MAX_HELD_OUT_BYTES": 4000, "SURVEYED_BYTES": 32_000}.items():
            monkeypatch.setattr(holding_out, name, value)
        monkeypatch.setattr(holding_out, "BATCH_PASSAGES", 100)
    first = write_lines(tmp_path / "a.jsonl", paragraphs(600, "x") + paragraphs(50, "y"))
    second = write(tmp_path / "b.txt", "\n\n".join(paragraphs(600, "z")))
    _, validation = sides(first, second)
    _, other = sides(second, first, seed=5, tokenizer="bpe", vocab_size=300)
    assert sorted(names_in(validation)) == sorted(names_in(other))
    assert (3000 < len(validation.replace(END_OF_TEXT, "").encode()) < 4600) == large


def test_the_share_holds_when_only_a_sample_is_surveyed(tmp_path, monkeypatch):
    monkeypatch.setattr(holding_out, "SURVEYED_BYTES", 50_000)
    _, validation = sides(write_lines(tmp_path / "a.jsonl", paragraphs(3000)), validation=0.02)
    assert 50 < len(names_in(validation)) < 70


def test_the_split_never_changes_since_saved_runs_depend_on_it(tmp_path):
    text = "\n\n".join(
        f"line{number} " + "la " * (number % 17) + str(number**3) + "!" for number in range(300)
    )
    assert names_in(sides(write(tmp_path / "a.txt", text))[1])[:3] == ["line34", "line35", "line36"]


def test_an_end_of_text_is_never_cut_in_two(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "LINES_CHARACTERS", 50)
    monkeypatch.setattr(texts, "PIECE_CHARACTERS", 50)
    documents = [f"AC{number}GT" for number in range(300)]
    found = END_OF_TEXT.join(sides(write(tmp_path / "a.txt", END_OF_TEXT.join(documents))))
    assert sorted(found.split(END_OF_TEXT)) == sorted(documents)


def test_a_new_bpe_learns_nothing_from_held_out_text(tmp_path):
    documents = [f"{chr(0x4E00 + 64 * number) * 40}" for number in range(40)]
    corpus = corpus_of(write_lines(tmp_path / "a.jsonl", documents), tokenizer="bpe")
    held_out = corpus.tokenizer.decode(corpus.validation.tolist()).split(END_OF_TEXT)
    assert {len(corpus.tokenizer.encode(text)) >= 40 for text in held_out} == {True}
    assert all(len(corpus.tokenizer.encode(text)) < 10 for text in set(documents) - set(held_out))


def test_a_text_that_cannot_be_divided_gives_its_end_with_a_warning(tmp_path, caplog):
    assert sides(write(tmp_path / "a.txt", "0123456789" * 3)) == [("0123456789" * 3)[:27], "789"]
    assert "its end is held out" in caplog.text


def test_each_side_gets_a_document_and_a_much_repeated_one_is_trained_on():
    for count in range(2, 12):
        for share in (0.01, 0.99):
            split = split_documents(range(count), [10] * count, share)
            assert sorted([*split.training, *split.validation]) == list(range(count))
            assert len(split.training) and len(split.validation)
    assert not len(split_documents([7, 7], [10, 10], 0.5).validation)
    split = split_documents([0] * 500 + [*range(1, 100), 1], [10] * 600, 0.1)
    assert split.validation.tolist() == list(range(500, 510))
    assert split.training.tolist() == [*range(500), *range(510, 599)]
    assert (
        content_digest("Café au\nlait")
        == content_digest("cafe\u0301 au lait ")
        != content_digest("cafe au lait")
    )


def test_validation_files_are_held_out_and_their_copies_dropped(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    documents, book = paragraphs(50), "\n\n".join(paragraphs(300, "b"))
    write_lines(tmp_path / "a.jsonl", [*documents, documents[0].replace(" ", "  ")])
    (tmp_path / "held").mkdir()
    write(tmp_path / "held" / "book.txt", book)
    others = write_lines(tmp_path / "held.json", [documents[0], "雪"])
    training, validation = sides(tmp_path, validation_file=[tmp_path / "held", others])
    assert training.split(END_OF_TEXT) == documents[1:]
    assert validation.split(END_OF_TEXT) == [book, documents[0], "雪"]
    assert "bytes in 3 documents" in caplog.text


def test_a_validation_file_that_leaves_nothing_or_has_nothing_is_refused(text_file, tmp_path):
    with pytest.raises(TextError, match=r"fruit\.txt has no text to train on: all of it is also in .*fruit"):
        corpus_of(text_file, validation_file=[text_file])
    with pytest.raises(TextError, match=r"--validation-file .*empty\.txt has too little text"):
        corpus_of(text_file, validation_file=[write(tmp_path / "empty.txt", "")])
    for other in ({"split": "last"}, {"validation": 0.2}):
        with pytest.raises(ValueError, match="takes the place of --validation and --split"):
            TrainSettings(validation_file=[text_file], **other)


def test_a_large_validation_file_is_sampled_all_through(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_VALIDATION_TOKENS", 640)
    _, validation = sides(text_file, validation_file=[write(tmp_path / "v.txt", "x" * 5000 + "y" * 5000)])
    assert validation == "x" * 320 + "y" * 320
