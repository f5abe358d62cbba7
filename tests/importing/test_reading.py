"""The containers that people save, read without running anything in them."""

import argparse
import gzip
import lzma
import os
import pickle
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from gptserve_model.errors import ModelError
from gptserve_model.formats.torch_files import read_plain_pickle, read_saved
from gptserve_model.loading import load_model
from tests.importing.checking import assert_same_model, imported, save_reference
from tests.importing.homemade import FromTorchLayers, Homemade

THEIRS = FromTorchLayers(batch_first=True)
STATE = THEIRS.state_dict()


@dataclass(slots=True)
class Config:
    n_head: int = 6


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in STATE.items()}


CONTAINERS = {
    "bare": STATE,
    "compiled and parallel": {"model": prefixed("module._orig_mod.")},
    "with an optimiser": {"optimizer_state_dict": {"state": prefixed("x") | prefixed("y")}, "weights": STATE},
    "with an average": {"ema_model": {name: 0 * tensor for name, tensor in STATE.items()}, "raw": STATE},
    "with objects": {"state": STATE, "loss": np.float32(1), "at": Path("a"), "n": defaultdict(int, a=1)},
    "a whole module": THEIRS,
    "a module in a dict": {"model": THEIRS, "step": 3},
    "a tuple": (STATE, {"step": 3}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers(name, tmp_path):
    torch.save(CONTAINERS[name], tmp_path / "ckpt.pt")
    tensors = read_saved(tmp_path / "ckpt.pt").tensors
    assert list(tensors) == list(STATE)
    torch.testing.assert_close(tensors, dict(STATE), rtol=0, atol=0)


@pytest.mark.parametrize("config", [Config(), argparse.Namespace(n_head=6)])
def test_pickled_settings_are_read_as_data(config, tmp_path):
    torch.save({"model": STATE, "config": config}, tmp_path / "ckpt.pt")
    assert read_saved(tmp_path / "ckpt.pt").settings() == {"n_head": 6}


def test_the_format_from_before_zip_files(tmp_path):
    torch.save(STATE, tmp_path / "ckpt.pt", _use_new_zipfile_serialization=False)
    assert list(read_saved(tmp_path / "ckpt.pt").tensors) == list(STATE)


def test_tensors_saved_on_a_gpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(STATE, tmp_path / "ckpt.pt")
    assert {tensor.device.type for tensor in read_saved(tmp_path / "ckpt.pt").tensors.values()} == {"cpu"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dropped", ["wte.weight", "lm_head.weight"])
def test_half_precision_with_a_tied_weight_saved_once(dtype, dropped, tmp_path):
    theirs = Homemade(tied=True, bias=True)
    for tensor in theirs.state.values():
        tensor.copy_(tensor.to(dtype))
    state = {name: tensor.to(dtype) for name, tensor in theirs.state.items() if name != dropped}
    ours = imported(tmp_path, state, reference=save_reference(tmp_path, theirs))
    assert_same_model(ours, theirs)
    assert {tensor.dtype for tensor in ours.weights.values()} == {dtype}


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_code_in_a_file_never_runs(tmp_path):
    marker = tmp_path / "ran"
    writes, makes = Calls(open, str(marker), "w"), Calls(os.mkdir, str(marker))
    torch.save({"model": STATE, "extra": writes}, tmp_path / "ckpt.pt")
    assert list(read_saved(tmp_path / "ckpt.pt").tensors) == list(STATE)
    torch.save({"model": STATE, "extra": makes}, tmp_path / "ckpt.pt")
    with pytest.raises(ModelError, match="cannot be read safely"):
        read_saved(tmp_path / "ckpt.pt")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"size": 3, "extra": [writes, makes]}))
    assert read_plain_pickle(tmp_path / "meta.pkl")["size"] == 3
    assert not marker.exists()


def test_unreadable_files_say_what_to_do(tmp_path):
    path = tmp_path / "ckpt.pt"
    torch.save(STATE, path, pickle_protocol=4)
    with pytest.raises(ModelError, match=r"torch\.save\(model\.state_dict\(\), path\)"):
        read_saved(path)
    torch.save(STATE, path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ModelError, match="cut short"):
        read_saved(path)


def test_a_file_of_another_kind_is_named_whatever_it_is_called(tmp_path):
    (tmp_path / "run").mkdir()
    torch.save(STATE, tmp_path / "run" / "ckpt.pt")
    saved = (tmp_path / "run" / "ckpt.pt").read_bytes()
    zipped, tarred = (
        Path(shutil.make_archive(tmp_path / "all", kind, tmp_path / "run")).read_bytes()
        for kind in ("zip", "tar")
    )
    files = {
        "GGUF file cannot be read": b"GGUF\x03\0\0\0" + bytes(100),
        "gzip.*gunzip": gzip.compress(saved),
        "xz.*unxz": lzma.compress(saved, preset=0),
        "zip archive.*unzip": zipped,
        "tar archive.*tar -xf": tarred,
        "web page": b"<!DOCTYPE html><title>ckpt.pt</title>",
    }
    for message, content in files.items():
        (tmp_path / "ckpt.pt").write_bytes(content)
        with pytest.raises(ModelError, match=message):
            load_model(tmp_path / "ckpt.pt")
