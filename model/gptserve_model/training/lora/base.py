"""Which model an adapter belongs to. A run does not save that model, but finds it again and checks it."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict

from gptserve_model.deferred import bands
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.folder import ADAPTER_CONFIG, CONFIG
from gptserve_model.formats.huggingface.hub import HUB_NAME
from gptserve_model.loading import load_without_options
from gptserve_model.model import Model
from gptserve_model.sources import BUNDLED
from gptserve_model.weights import Weights

CONFIGS = (CONFIG, ADAPTER_CONFIG)


class Base(BaseModel):
    """The model from --init."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    location: str  # This is an absolute path or a hub name, so it holds in any working folder.
    digest: str
    commit: str | None = None  # A hub name may come to mean newer weights, and this still names the old ones.

    @classmethod
    def of(cls, init: str, model: Model) -> "Base":
        location = location_of(init)
        return cls(location=location, digest=model_digest(model), commit=_commit_of(location))

    @property
    def pinned(self) -> str:
        """The location, with the commit as its revision if it is on the hub."""
        return f"{self.location.partition('@')[0]}@{self.commit}" if self.commit else self.location

    def found_at(self, location: str) -> "Base":
        """The same model, in another place."""
        if location in (self.location, self.pinned):
            return self
        return Base(location=location, digest=self.digest, commit=_commit_of(location))

    def load(self, places: Sequence[str], option: str = "--init") -> tuple[str, Model]:
        """The first of `places` that has this very model, with the model. The error is about the first."""
        problems = []
        for place in dict.fromkeys(map(location_of, places)):
            try:
                model = load_without_options(place)
            except ModelError as error:
                problems.append(str(error))
                continue
            if model_digest(model) == self.digest:
                return place, model
            problems.append(f"{place} has other weights")
            del model
        raise ModelError(
            f"the adapter needs the model that it was trained on, which was {self.location}, "
            f"but {problems[0]}. Give {option} the place where that model is now, "
            "or its NAME@REVISION on the hub"
        )


def location_of(init: str) -> str:
    """A path becomes absolute, and a hub name stays as it is."""
    path = Path(init).expanduser()
    if path.is_file():  # A link keeps its own name, whose ending may say what kind of file it is.
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else init


def _commit_of(location: str) -> str | None:
    """The commit that a hub name stood for when it was last loaded. The hub is not asked."""
    if not HUB_NAME.fullmatch(location) or location == BUNDLED:
        return None
    from huggingface_hub import try_to_load_from_cache  # It is slow to import.

    repository, _, revision = location.partition("@")
    found = (try_to_load_from_cache(repository, file, revision=revision or None) for file in CONFIGS)
    return next((Path(path).parent.name for path in found if isinstance(path, str)), None)


def model_digest(model: Model) -> str:
    """A digest of the weights in memory, which is the same whatever files they came from."""
    specs = model.graph.tensors
    tables = {name for name in model.weights if name in specs and not specs[name].trainable}
    parameters = {name: tensor for name, tensor in model.weights.items() if name not in tables}
    # Another kind of CPU may round a computed table's last bits otherwise, so only its size counts.
    sizes = [f"{_magnitude(model.weights[name]):.5g}" for name in sorted(tables)]
    return hashlib.sha256(repr([weights_digest(parameters), sizes]).encode()).hexdigest()


def weights_digest(weights: Weights) -> str:
    """The SHA-256 of some tensors' names, shapes, precisions and elements."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name].detach().cpu().contiguous()
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _magnitude(table: torch.Tensor) -> float:
    """The sum of the finite elements' absolute values."""
    return math.fsum(float(band.nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64)) for band in bands(table))
