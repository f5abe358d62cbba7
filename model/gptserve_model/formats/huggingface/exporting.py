"""Writes a model as a Hugging Face folder."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.folder import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from gptserve_model.formats.huggingface.usual_classes import write_as_usual_class
from gptserve_model.model import Model


def export_folder(model: Model, folder: Path) -> None:
    """Write the model into `folder`, where it appears whole or not at all."""
    if not isinstance(model.architecture, ModelConfig) and not model.origin:
        raise ModelError(
            f"{model.name} was recorded from a module, and names no class of transformers to load it with. "
            "Its checkpoint is a safetensors file that has the parameters under the module's own names"
        )
    with new_folder(folder) as partial:
        if isinstance(model.architecture, ModelConfig):
            settings = write_as_usual_class(model.name, model.architecture, model.weights, partial)
            _write_settings(model, settings, partial)
        else:
            from gptserve_model.formats.huggingface import origin  # It imports transformers.

            _write_settings(model, origin.write_as_its_class(model, partial), partial)
            origin.check_folder(model, partial)


def _write_settings(model: Model, config: dict[str, Any], folder: Path) -> None:
    """Writes every file but the weights."""
    _write_json(folder / CONFIG, config if model.origin else config | _ends(model.defaults))
    write_text_settings(model, folder)


def write_text_settings(model: Model, folder: Path) -> None:
    """Writes the tokenizer and the generation config. What the model's origin says is kept, if it has one."""
    defaults, origin = model.defaults, model.origin
    generation = origin.generation_config if origin else _sampling(defaults)
    files: dict[str, Any] = {GENERATION_CONFIG: generation | _ends(defaults)}
    if tokenizer := model.tokenizer:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": model.info.context}
        for name, id_ in (("bos_token", defaults.bos_id), ("eos_token", next(iter(defaults.eos_ids), None))):
            # Naming a token makes it special, so one that the origin's tokenizer did not name is left alone.
            settings[name] = None if id_ is None or origin else tokenizer.label(id_)
        if defaults.chat_template:
            settings["chat_template"] = defaults.chat_template
        if defaults.chat_template or origin:
            settings |= defaults.chat_tokens
        files["tokenizer_config.json"] = (origin.tokenizer_config if origin else {}) | settings
        files["tokenizer.json"] = json.loads(tokenizer.definition)
    for name, content in files.items():
        _write_json(folder / name, content)


def _ends(defaults: GenerationDefaults) -> dict[str, Any]:
    eos = defaults.eos_ids[0] if len(defaults.eos_ids) == 1 else list(defaults.eos_ids) or None
    return {"bos_token_id": defaults.bos_id, "eos_token_id": eos}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="ascii")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files become those of `folder` if the block ends well."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ModelError(
            f"{folder.absolute()} exists and is not an empty folder; "
            "give --out the name of a new folder, which is then made"
        )
    # A folder that exists is filled and not replaced, because it may be the shell's own or a mount.
    exists = folder.exists()
    home = folder if exists else folder.resolve().parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
        partial = Path(scratch, "model")
        partial.mkdir()
        yield partial
        if not exists:
            partial.rename(folder)
            return
        # Readers know a model by its config, so that comes last.
        for file in sorted(partial.iterdir(), key=lambda file: file.name in (CONFIG, ADAPTER_CONFIG)):
            file.rename(folder / file.name)


def _sampling(defaults: GenerationDefaults) -> dict[str, Any]:
    """transformers samples only with `do_sample`, and takes no temperature of 0."""
    given = defaults.sampling.given
    if given.get("temperature") == 0:
        return {"do_sample": False} | {name: given[name] for name in given.keys() & {"repetition_penalty"}}
    return given and given | {"do_sample": True}
