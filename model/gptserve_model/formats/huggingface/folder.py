"""The files of a Hugging Face model: which there are, where they are, and whether they have changed."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.hub import HUB_NAME, download_first, download_snapshot, list_files
from gptserve_model.formats.kinds import refuse_placeholder
from gptserve_model.storage.files import read_json, settled_stamp

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
VOCABULARIES = ["tokenizer.json", "vocab.json", "vocab.txt", "*.model", "tokenizer.model*", "tekken.json"]
# All that a conversion reads, but for the weights.
SMALL_FILES = [
    CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, *VOCABULARIES, "tokenizer*.json", "merges.txt",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/*",
]  # fmt: skip
WEIGHT_FILES = ["*.safetensors", "*.bin", "*.index.json"]
# In transformers' order of preference.
MODEL_WEIGHTS = [
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
]  # fmt: skip
ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
GGUF_SUFFIX = ".gguf"


def is_model_folder(path: Path) -> bool:
    """Whether `path` is a Hugging Face folder, of a model or of an adapter."""
    return (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file()


@dataclass(frozen=True)
class ModelFolder:
    """A folder of the user's, or a revision in the hub client's cache, whose weights come on demand."""

    path: Path
    hub_name: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        if (path := Path(name).expanduser()).is_dir():
            return cls(path.resolve())
        if not HUB_NAME.fullmatch(name):
            raise ModelError(f"there is no folder {name}")
        return cls(download_snapshot(name, SMALL_FILES, revision), name)

    @property
    def identity(self) -> str:
        """A name for the model that stays the same when it is saved again, or gets a new revision."""
        return self.hub_name or str(self.path)

    @property
    def has_adapter(self) -> bool:
        return (self.path / ADAPTER_CONFIG).is_file()

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.files(VOCABULARIES))

    def check_holds_a_model(self) -> None:
        if not is_model_folder(self.path):
            raise self._lacks(f"there is no {CONFIG}; give a checkpoint file or a Hugging Face folder")

    def base(self) -> Self:
        """The folder that holds the model itself. As in transformers, one beside an adapter comes first."""
        weights_beside = not self.hub_name and (self.path / CONFIG).is_file() and self.files(MODEL_WEIGHTS)
        if weights_beside or not self.has_adapter:
            return self
        settings = self.settings(ADAPTER_CONFIG)
        name = settings.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise ModelError(f"{ADAPTER_CONFIG} names no base model; set its base_model_name_or_path")
        try:
            base = self.find(name, settings.get("revision"))
            if not (base.path / CONFIG).is_file():
                raise ModelError(f"{name} has no {CONFIG}")
        except ModelError as error:
            raise ModelError(
                f"the adapter's base model (base_model_name_or_path in {ADAPTER_CONFIG}) is needed: {error}"
            ) from None
        return base

    def files(self, patterns: list[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern) if path.is_file()})

    def stamps(self, with_weights: bool = False) -> list[tuple[str, int, int, int]]:
        stamps = []
        for path in self.files(SMALL_FILES + WEIGHT_FILES if with_weights else SMALL_FILES):
            with suppress(FileNotFoundError):  # The folder is being saved.
                stamps.append(settled_stamp(path))
        return stamps

    def settings(self, file: str) -> dict[str, Any]:
        """One of the folder's JSON files, or nothing if it is absent."""
        path = self.path / file
        if not path.is_file():
            return {}
        refuse_placeholder(path)
        settings = read_json(path)
        if not isinstance(settings, dict):
            raise ModelError(f"{file} does not hold a JSON object")
        return settings

    def model_weights(self) -> list[Path]:
        named = self.settings(CONFIG).get("transformers_weights")
        return self._weight_files([str(named)] if named else MODEL_WEIGHTS)

    def adapter_weights(self) -> list[Path]:
        return self._weight_files(ADAPTER_WEIGHTS)

    def _weight_files(self, candidates: list[str]) -> list[Path]:
        """The first of `candidates` that there is, or the shards that it lists, downloaded if need be."""
        if not (first := self._first(candidates)):
            raise self._lacks(f"there are no weights: no {' or '.join(candidates)}")
        if first.suffix != ".json":
            return [first]
        weight_map = self.settings(first.name).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise ModelError(f"{first.name} has no weight_map")
        shards = []
        for name in sorted(set(map(str, weight_map.values()))):
            if not (shard := self._first([name])):
                raise ModelError(f"{first.name} lists {name!r}, which is not in the folder")
            shards.append(shard)
        return shards

    def _first(self, names: list[str]) -> Path | None:
        # A file elsewhere would have no stamp, and could be any of the user's.
        names = [name for name in names if Path(name).name == name]
        if self.hub_name:
            return download_first(self.hub_name, names, revision=self.path.name)
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    def _lacks(self, problem: str) -> ModelError:
        names = list_files(self.hub_name) if self.hub_name else [path.name for path in self.path.iterdir()]
        if files := sorted(name for name in names if name.lower().endswith(GGUF_SUFFIX)):
            folder, at, revision = self.hub_name.partition("@") if self.hub_name else (self.path, "", "")
            problem = f"its weights are GGUF, so name the file, as in {folder}/{files[0]}{at}{revision}"
            problem += f" (it also has {', '.join(files[1:]):.400})" if files[1:] else ""
        return ModelError(problem)
