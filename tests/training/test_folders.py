"""Which files a folder gives."""

import gzip
import logging

import pytest

from gptserve_model.errors import TextError
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.settings import TrainSettings

CODE = b"def f():\n    return 1\n" * 50
# These are put together here, so that no scanner takes this file for a leak.
PRIVATE_KEY = b'KEY = "-----BEGIN RSA PRIVATE ' + b"KEY-----\\n" + b"MIIEow" * 10
TOKEN = b"token: ghp" + b"_" + b"a1B" * 12


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def found(root, **options):
    return [
        path.relative_to(root).as_posix() for path in find_sources([root], TrainSettings(**options)).files
    ]


def test_a_project_gives_what_its_people_wrote(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    written = ["Makefile", "README.md", "lib/a.zig", "lib/block.c", "lib/secrets.py", "main.py", "web/app.js"]
    others = [
        *(".env", ".git/config", "prod.env", "deploy/id_rsa", "deploy/server.key", "passwords.txt"),
        *("node_modules/x/README.md", "env/pyvenv.cfg", "env/lib/a.py", "build/a.py", "web/dist/a.js"),
        *("uv.lock", "package-lock.json", "go.sum", "web/a.min.js", "table.csv", "nohup.out"),
        *("m.log.jsonl", "m.log.jsonl.previous"),
    ]
    make(tmp_path, dict.fromkeys(written + others, CODE))
    make(tmp_path, {"web/packed.js": b"a=1;" * 500, "settings.py": PRIVATE_KEY, "ci.yml": TOKEN})
    make(
        tmp_path,
        {"a.out2": b"\x7fELF\0", "fixture.txt": b"\0\1", "old.c": b"/* caf\xe9 */", "doc": b"%PDF-1.4"},
    )
    make(tmp_path, {"x.py.gz": gzip.compress(CODE), "x.bin.gz": gzip.compress(bytes(9))})
    assert found(tmp_path) == [*written, "x.py.gz"]
    for line in (
        "as possible secrets: ci.yml, passwords.txt, prod.env, settings.py, deploy/id_rsa and 1 more.",
        "as dependencies or builds: build/, env/, node_modules/, web/dist/.",
        "as binary: a.out2, doc, fixture.txt, x.bin.gz.",
        "as not UTF-8 (see --encoding): old.c.",
    ):
        assert line in caplog.text
    assert "old.c" in found(tmp_path, encoding="cp1252")
    assert find_sources([tmp_path / "uv.lock"]).files == [tmp_path / "uv.lock"]


def test_gitignore_holds_within_the_folder(tmp_path):
    root = tmp_path / "project"
    make(tmp_path, {".gitignore": b"project/\n*.c\n"})
    make(
        root,
        {
            ".gitignore": b"\xef\xbb\xbf*.gen.py\r\n/top.py\r\ncache/\r\n!\r\n",
            "sub/.gitignore": b"!kept.gen.py",
        },
    )
    kept = ["a.c", "sub/cache", "sub/kept.gen.py", "sub/top.py"]
    make(root, dict.fromkeys([*kept, "top.py", "a.gen.py", "sub/b.gen.py", "cache/notes.md"], CODE))
    assert found(root) == kept


def test_a_folder_of_data_that_git_ignores_is_still_read(tmp_path):
    make(tmp_path, {".gitignore": b"*\n!README.md", "a.txt": b"text", "README.md": b"about"})
    assert found(tmp_path) == ["README.md", "a.txt"]


def test_gitignore_takes_nothing_from_a_folder_of_prose(tmp_path):
    make(tmp_path, {".gitignore": b"drafts/", "a.txt": b"text", "drafts/b.txt": b"more"})
    assert found(tmp_path) == ["a.txt", "drafts/b.txt"]


def test_a_folder_of_nothing_but_json_is_a_data_set(tmp_path):
    make(tmp_path, {"0.json.gz": gzip.compress(b'{"text": "a"}'), "1.json": b'{"text": "b"}'})
    assert found(tmp_path) == ["0.json.gz", "1.json"]


def test_among_texts_no_name_means_a_build_or_a_secret(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    names = ["build/house.md", "secrets.txt", "target/dist/archery.txt"]
    make(tmp_path, dict.fromkeys([*names, "index.json", "LICENSE"], b"text"))
    assert found(tmp_path) == names
    assert "builds" not in caplog.text


def test_a_script_beside_texts_in_another_encoding_does_not_take_their_place(tmp_path):
    make(tmp_path, {"prepare.py": CODE, "book.txt": "un\ncafé\n".encode("cp1252") * 100})
    with pytest.raises(TextError, match=r"book\.txt, line 2 is not UTF-8.*--encoding"):
        Corpus(find_sources([tmp_path]), TrainSettings())


def test_other_records_beside_code_are_left_out_unless_they_are_the_data(tmp_path):
    make(tmp_path, {"a.py": CODE, "fixture.jsonl": b'{"id": 1}\n', "notes.jsonl": b'{"text": "a"}\n'})
    assert found(tmp_path) == ["a.py", "notes.jsonl"]
    make(tmp_path, {"fixture.jsonl": b'{"id": 1}\n' * 500})
    assert "fixture.jsonl" in found(tmp_path)


def test_prose_is_every_text_file_and_nothing_else(tmp_path):
    prose = ["a.txt", "build/b.md", "node_modules/c.rst"]
    make(tmp_path, {".gitignore": b"a.txt"} | dict.fromkeys([*prose, "d.py", "e.txt.gz"], CODE))
    assert found(tmp_path, file_kinds="prose") == prose


def test_a_folder_with_no_text_says_what_it_has(tmp_path):
    make(tmp_path, {"a.csv": b"1,2", "b.png": b"\x89PNG\0"})
    with pytest.raises(TextError, match=r"holds no text\. Left out as data: a\.csv; as binary: b\.png"):
        found(tmp_path)
