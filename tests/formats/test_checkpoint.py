"""Our own file format."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import gptserve
from gptserve_model.config import ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import read_safetensors, save_checkpoint
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.models import DATA, LLAMA, random_model

MODEL = random_model(Tokenizer.from_characters("abé"), eos_ids=(3,), **LLAMA)


@pytest.fixture
def path(tmp_path):
    save_checkpoint(MODEL, tmp_path / "mine.safetensors")
    return tmp_path / "mine.safetensors"


def rewrite(path, metadata=None, tensors=None):
    weights, old = read_safetensors(path)
    weights = {name: t.clone() for name, t in (weights | (tensors or {})).items() if t is not None}
    save_file(weights, path, old | (metadata or {}))


def test_a_model_survives_a_round_trip(path):
    loaded = load_model(path)
    assert (loaded.name, loaded.architecture, loaded.defaults) == ("mine", MODEL.architecture, MODEL.defaults)
    assert loaded.tokenizer.encode("béa雪") == MODEL.tokenizer.encode("béa雪")
    torch.testing.assert_close(loaded.weights, MODEL.weights, rtol=0, atol=0)


def test_format_1_still_opens():
    with gptserve.load(DATA / "format-1.safetensors") as model:
        result = model.generate("ab", temperature=0, max_new_tokens=6, logprobs=0)
    assert result.token_ids == [248, 184, 177, 24, 214, 31]
    assert result.logprobs[0].logprob == pytest.approx(-3.06076, abs=1e-4)


def test_a_failed_save_leaves_the_previous_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        save_checkpoint(random_model(), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_running_model_does_not_depend_on_its_file(path, backend):
    with gptserve.load(path, backend=backend) as model:
        before = model.generate("ab", seed=0)
        path.write_bytes(b"")
        assert model.generate("ab", seed=0) == before


DAMAGE = {
    "is empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "no model's weights": lambda path: torch.save({}, path),
    "upgrade gptserve": lambda path: rewrite(path, {"gptserve_format": "3"}),
    "metadata is not valid": lambda path: rewrite(path, {"config": "{}"}),
    "tokenizer cannot be read": lambda path: rewrite(path, {"tokenizer": "{"}),
    "NaN": lambda path: rewrite(path, tensors={"final_norm.weight": torch.tensor([1.0] * 63 + [torch.nan])}),
    "'final_norm.weight' is missing": lambda path: rewrite(path, tensors={"final_norm.weight": None}),
    "'extra' has no place": lambda path: rewrite(path, tensors={"extra": torch.ones(1)}),
    r"model needs \(64,\)": lambda path: rewrite(path, tensors={"final_norm.weight": torch.ones(3)}),
    "GGUF": lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(100)),
    "no such file": lambda path: path.unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_with_its_cause(path, cause):
    DAMAGE[cause](path)
    with pytest.raises(ModelError, match=f"mine.safetensors.*{cause}"):
        load_model(str(path))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layers": 1e9}, "layers: .* the most is 4,096"),
        ({"context": 1e30}, "context: .* the most is"),
        ({"context": 10**30}, "context: .* the most is"),
        ({"heads": 2**40, "kv_heads": 2**40}, "heads: .* the most is"),
        ({"context": 2**24, "positions": "sinusoidal"}, "context of 16,777,216 is too long"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_built(path, change, named):
    rewrite(path, {"config": json.dumps(MODEL.architecture.model_dump() | change)})
    with pytest.raises(ModelError, match=named):
        load_model(path)


def test_the_largest_published_sizes_are_allowed():
    llama_405b = {"width": 16384, "layers": 126, "heads": 128, "head_size": 128, "mlp_width": 53248}
    sizes = llama_405b | {"context": 4_194_304, "vocab_size": 262_144}
    assert ModelConfig(**MODEL.architecture.model_dump() | sizes).context == 4_194_304


def test_a_tokenizer_larger_than_the_embedding_is_refused():
    with pytest.raises(ModelError, match="only 20 rows"):
        replace(random_model(vocab_size=20), tokenizer=MODEL.tokenizer)
