"""Hub names, against a hub of our own on this machine."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import peft
import pytest
import torch
from huggingface_hub import constants

from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.loading import read_tokenizer
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model
from gptserve_model.sources import find_files
from tests.support.folders import assert_same_logits, byte_tokenizer, edit_json, save_gguf, save_tiny


class Hub(BaseHTTPRequestHandler):
    """Each folder of `server.root` is the repository us/FOLDER, whose revision is a digest of its files.

    A folder FOLDER@BRANCH is a branch of it.
    """

    def do_GET(self):
        name, _, rest = urlparse(self.path).path.partition("/us/")[2].partition("/")
        folder = self.server.root / name
        if not name or not folder.is_dir():
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        asked = rest.split("/")[1] if "/" in rest else "main"
        for branch in [folder, *self.server.root.glob(f"{name}@*")]:
            paths = sorted(path for path in branch.rglob("*") if path.is_file())
            files = {path.relative_to(branch).as_posix(): path.read_bytes() for path in paths}
            revision = hashlib.sha1(b"".join(files.values())).hexdigest()
            if asked in (revision, branch.name.partition("@")[2] or "main"):
                break
        else:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if rest.startswith("tree/"):
            tree = [
                {"type": "file", "path": file, "size": len(files[file]), "oid": revision} for file in files
            ]
            return self.reply(200, {}, json.dumps(tree).encode())
        if not rest.startswith("resolve/"):
            about = {"id": f"us/{name}", "sha": revision, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, {}, json.dumps(about).encode())
        if name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if (file := unquote(rest.split("/", 2)[2])) not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision})
        self.server.asked_for.add(file)
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(files[file]).hexdigest()}
        return self.reply(200, headers, files[file])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hub_at(port):
    with pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        yield


@contextmanager
def no_network():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with hub_at(deaf.getsockname()[1]):
            yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, hub_at(server.server_port):
        server.root, server.asked_for = tmp_path, set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_name_follows_the_hub_and_starts_without_it(hub, tmp_path, capfd):
    for seed in (0, 1):
        theirs = save_tiny("llama", tmp_path / "tiny", seed, max_shard_size="100KB")
        byte_tokenizer().save_pretrained(tmp_path / "tiny")
        capfd.readouterr()
        assert_same_logits(theirs, load_model("us/tiny"))
        assert capfd.readouterr().err == ""
    with no_network():
        assert_same_logits(theirs, load_model("us/tiny"))
        assert read_tokenizer("us/tiny")[0].encode("the") == [257]


def test_an_adapter_and_its_base_may_both_be_names(hub, tmp_path):
    base = save_tiny("llama", tmp_path / "base")
    torch.save(base.state_dict(), tmp_path / "base" / "pytorch_model.bin")
    (tmp_path / "base" / "model.safetensors").unlink()
    theirs = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "tuned")
    edit_json(tmp_path / "tuned" / "adapter_config.json", base_model_name_or_path="us/base")
    assert_same_logits(theirs, load_model("us/tuned"))
    with no_network():
        assert_same_logits(theirs, load_model("us/tuned"))


def test_named_templates_come_from_their_folder_and_no_other_folder_is_fetched(hub, tmp_path):
    save_tiny("llama", tmp_path / "tiny")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }} at hand {{ messages }}"}
    tokenizer.save_pretrained(tmp_path / "tiny")
    (tmp_path / "tiny" / "original").mkdir()
    (tmp_path / "tiny" / "original" / "tokenizer.model").write_text("a second copy")
    assert "at hand" in read_tokenizer("us/tiny")[1].chat_template
    assert [file for file in hub.asked_for if "/" in file] == ["additional_chat_templates/tool_use.jinja"]


def test_only_weights_that_will_be_used_are_downloaded(hub, tmp_path):
    save_tiny("llama", tmp_path / "tiny")
    byte_tokenizer().save_pretrained(tmp_path / "tiny")
    (tmp_path / "tiny" / "pytorch_model.bin").write_text("a second copy")
    edit_json(tmp_path / "tiny" / "config.json", model_type="t5")
    read_tokenizer("us/tiny")
    with pytest.raises(ModelError, match="t5"):
        load_model("us/tiny")
    assert "model.safetensors" not in hub.asked_for
    edit_json(tmp_path / "tiny" / "config.json", model_type="llama")
    load_model("us/tiny")
    assert "pytorch_model.bin" not in hub.asked_for


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mistyped", "check the spelling"),
        ("gated", "is gated: accept its terms"),
        ("quantised", "us/quantised/q4.gguf"),
    ],
)
def test_a_name_that_cannot_be_had_is_explained(name, cause, hub, tmp_path):
    save_tiny("llama", tmp_path / "gated")
    (tmp_path / "quantised").mkdir()
    (tmp_path / "quantised" / "q4.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelError, match=cause):
        load_model(f"us/{name}")


def test_a_gguf_file_is_named_after_its_repository(hub, tmp_path):
    (tmp_path / "packed").mkdir()
    theirs = save_gguf(tmp_path / "packed" / "f32.gguf", "F32")
    assert_same_logits(theirs, load_model("us/packed/f32.gguf"))
    (tmp_path / "packed@v1").mkdir()
    (tmp_path / "packed@v1" / "f32.gguf").write_bytes(b"GGUF of v1")
    pinned = find_files("us/packed/f32.gguf@v1", ImportSettings())
    assert (pinned.name, pinned.path.read_bytes()) == ("f32@v1", b"GGUF of v1")
    with pytest.raises(ModelError, match="no such file, here or in us/packed"):
        load_model("us/packed/q4.gguf")
    with no_network():
        assert_same_logits(theirs, load_model("us/packed/f32.gguf"))


def test_a_revision_follows_an_at_sign(hub, tmp_path, monkeypatch):
    newest, older = (
        save_tiny("llama", tmp_path / "tiny"),
        save_tiny("llama", tmp_path / "tiny@refs%2Fpr%2F1", 1),
    )
    byte_tokenizer().save_pretrained(tmp_path / "tiny@refs%2Fpr%2F1")
    commit = find_files("us/tiny@refs/pr/1", ImportSettings()).path.name
    for network in (nullcontext, no_network):
        with network():
            assert_same_logits(newest, load_model("us/tiny"))
            assert_same_logits(older, model := load_model("us/tiny@refs/pr/1"))
            assert model.name == "us/tiny@refs/pr/1"
            assert read_tokenizer(f"us/tiny@{commit}")[0].encode("the") == [257]
    with pytest.raises(ModelError, match="no such branch, tag or commit"):
        load_model("us/tiny@v9")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").rename("tiny@v9")
    assert find_files("tiny@v9", ImportSettings()).path == tmp_path / "tiny@v9"


def test_no_network_is_named(hub):
    with no_network(), pytest.raises(ModelError, match="cannot be reached"):
        load_model("us/tiny")
