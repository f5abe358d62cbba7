"""Reads what `torch.save` or safetensors wrote, as inert data: no code in a checkpoint ever runs."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import ADAPTER_FORMAT_KEY, read_safetensors
from gptserve_model.storage.files import read_when_whole

# torch.compile and DistributedDataParallel put these before the names of a model's tensors.
WRAPPER_PREFIXES = re.compile(r"(^|(?<=\.))_orig_mod\.|^(module\.)+")
# What is stored under a key with one of these words is no part of the model.
TRAINING_STATE_WORDS = {"optimizer", "optimizers", "optimiser", "optim", "opt", "scheduler", "scaler", "rng"}
MAX_NESTING_DEPTH = 12  # Set by hand, to end the search in objects that refer to each other.
MAX_SEARCHED_KEYS = 1000  # Set by hand: a larger dict is a vocabulary or a state dict, and not settings.
SIGNATURE_BYTES = 512  # This is the size of a tar header, which has the latest signature.

UNPACK_ADVICE = "unpack it with `{}`, and give the file that comes out"
# These get mistaken for checkpoints. Each signature has a name and advice. `read_safetensors` names GGUF.
OTHER_FORMATS = {
    rb"\x1f\x8b\x08": ("compressed with gzip", UNPACK_ADVICE.format("gunzip` or `tar -xf")),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", UNPACK_ADVICE.format("bunzip2` or `tar -xf")),
    rb"\xfd7zXZ\0": ("compressed with xz", UNPACK_ADVICE.format("unxz` or `tar -xf")),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", UNPACK_ADVICE.format("unzstd` or `tar -xf")),
    rb"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", UNPACK_ADVICE.format("7z x")),
    rb".{257}ustar[\0 ]": ("a tar archive", UNPACK_ADVICE.format("tar -xf")),
    rb"\x89HDF\r\n": (
        "an HDF5 file, as Keras writes, which gptserve does not read",
        "give a file from torch.save or safetensors",
    ),
    rb"(?i)\s*<(!doctype html|html)": (
        "a web page",
        "download the file itself, and not the page that shows it",
    ),
}


class Inert:
    """Stands in for a pickled class or function, and only keeps the state that it is given."""

    def __new__(cls, *_: Any, **__: Any) -> "Inert":
        return super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # An object with slots is pickled as a pair: its `__dict__`, and a dict of its slots.
        for part in state if isinstance(state, tuple) else [state]:
            if isinstance(part, dict):
                vars(self).update(part)


def stub_for(name: str) -> Any:
    """A harmless replacement for the class or function that a pickle calls `name`."""
    if name in ("collections.defaultdict", "collections.OrderedDict", "collections.Counter"):
        return lambda *_: {}
    return type(name.rpartition(".")[2], (Inert,), {})


@dataclass(frozen=True)
class Saved:
    """What a checkpoint holds.

    `tensors` are in the order in which the model registered them, if the file keeps that. `extras` are
    whatever else is stored, such as settings or a vocabulary, by dotted path.
    """

    tensors: dict[str, Tensor]
    extras: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        """Plain values by their own name. A name that is stored with two values is left out."""
        found: dict[str, set[Any]] = {}
        for path, value in self.extras.items():
            if isinstance(value, bool | int | float | str):
                found.setdefault(path.rpartition(".")[2], set()).add(value)
        return {name: values.pop() for name, values in found.items() if len(values) == 1}


def read_saved(path: Path) -> Saved:
    """Find the model's weights in a file, however they are nested, and keep what is stored beside them."""
    return read_when_whole(path, _read_saved)


def _read_saved(path: Path) -> Saved:
    with path.open("rb") as file:
        start = file.read(SIGNATURE_BYTES)
    # A safetensors file begins with its header's length, in 8 bytes of which the last is 0, and then JSON.
    is_safetensors = start[7:9] == b"\0{"
    for signature, (kind, advice) in OTHER_FORMATS.items():
        if not is_safetensors and re.match(signature, start, re.DOTALL):
            raise ModelError(f"it is {kind}; {advice}")
    if is_safetensors or not start.startswith((b"PK\x03\x04", b"\x80")):
        tensors, metadata = read_safetensors(path, mapped=False)  # Its script may save over it at any time.
        if ADAPTER_FORMAT_KEY in metadata:
            raise ModelError(
                f"it is only the adapter of {path.stem}.safetensors; use that checkpoint, "
                "or the folder that `gptserve export` makes of this file"
            )
        root: Any = {name: tensors[name] for name in sorted(tensors, key=_natural_order)}
    else:
        root = _torch_load(path)

    extras = dict(flatten(root))
    candidates = {
        path: found
        for path, value in [("", root), *extras.items()]
        if (found := _tensors_of(value)) and sum(tensor.ndim >= 2 for tensor in found.values()) >= 2
    }
    if not candidates:
        raise ModelError("it holds no model's weights")
    # Beside the weights there may be their moving average, or a part of the same module.
    chosen = min(candidates, key=lambda path: ("ema" in words(path), -len(candidates[path]), len(path)))
    tensors = {
        WRAPPER_PREFIXES.sub("", WRAPPER_PREFIXES.sub("", name)): t.detach()
        for name, t in candidates[chosen].items()
    }
    return Saved(tensors, {path: value for path, value in extras.items() if not isinstance(value, Tensor)})


def read_plain_pickle(path: Path) -> Any:
    """A file from `pickle.dump`, with a stub for every class or function that it names."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return stub_for(f"{module}.{name}")

    try:
        return Unpickler(io.BytesIO(path.read_bytes())).load()
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelError(f"{path.name} is not a pickle of plain data: {error}") from None


def flatten(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Everything inside dicts and inert objects, containers included, by dotted path."""
    items = vars(value) if isinstance(value, Inert) else value
    # Some scripts save a tuple, as in torch.save((weights, settings), path).
    if isinstance(value, tuple | list) and not path:
        items = {str(index): item for index, item in enumerate(value)}
    if not isinstance(items, dict) or depth > MAX_NESTING_DEPTH or len(items) > MAX_SEARCHED_KEYS:
        return
    for key, item in items.items():
        if isinstance(key, str) and not TRAINING_STATE_WORDS & set(words(key)):
            yield path + key, item
            yield from flatten(item, f"{path}{key}.", depth + 1)


def words(name: str) -> list[str]:
    """`blocks.0.selfAttn.wq` is blocks, 0, self, attn, w, q."""
    found = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
    return [part for word in found for part in re.sub(r"^([wb])([qkv]+|o)$", r"\1 \2", word).split()]


def _natural_order(name: str) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in words(name)]


def _torch_load(path: Path) -> Any:
    zipped = zipfile.is_zipfile(path)
    if zipped and not any(name.endswith("data.pkl") for name in _zipped_names(path)):
        raise ModelError(
            f"it is a zip archive that torch.save did not write; {UNPACK_ADVICE.format('unzip')}"
        )
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
            with torch.serialization.safe_globals([(stub_for(name), name) for name in names]):
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        text = str(error)
        detail = re.search(r"Unsupported [^\n]*?(?= was not|\n|$)|Trying to load unsupported[^\n]*", text)
        cause = detail[0] if detail else "an unknown object"
        if isinstance(error, pickle.UnpicklingError) or detail:
            raise ModelError(
                f"it is pickled in a way that cannot be read safely ({cause}); "
                "where it was trained, save it again with torch.save(model.state_dict(), path)"
            ) from None
        first_line = text.partition("\n")[0]
        raise ModelError(f"it is cut short, or is not from torch.save: {first_line}") from None


def _zipped_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise ModelError(f"it is a damaged zip archive: {error}") from None


def _tensors_of(value: Any, depth: int = 0) -> dict[str, Tensor]:
    """A state dict's tensors, or those of a whole pickled module."""
    if isinstance(value, dict):
        return {
            name: item for name, item in value.items() if isinstance(name, str) and isinstance(item, Tensor)
        }
    fields = vars(value) if isinstance(value, Inert) and depth <= MAX_NESTING_DEPTH else {}
    if not isinstance(fields.get("_modules"), dict):
        return {}
    found = _tensors_of(fields.get("_parameters")) | _tensors_of(fields.get("_buffers"))
    for child, module in fields["_modules"].items():
        found |= {f"{child}.{name}": tensor for name, tensor in _tensors_of(module, depth + 1).items()}
    return found
