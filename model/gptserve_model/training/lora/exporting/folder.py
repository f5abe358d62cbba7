"""The folder of an exported adapter: its weights, its config, its tokenizer and the name of its base."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from gptserve_model.config import ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import write_safetensors
from gptserve_model.formats.huggingface.exporting import export_folder, new_folder, write_text_settings
from gptserve_model.formats.huggingface.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.sources import FILE_SUFFIXES, PretrainedFolder, find_files
from gptserve_model.training.lora.base import location_of
from gptserve_model.training.lora.exporting.changes import changes_of
from gptserve_model.training.lora.exporting.layout import PeftLayout
from gptserve_model.training.lora.exporting.modules import place_changes
from gptserve_model.training.saving.adapter_file import SavedAdapter

log = logging.getLogger(__name__)

BASE_FOLDER = "base"


def export_adapter(saved: SavedAdapter, folder: Path, base: str | None = None) -> None:
    """Write the adapter into `folder`, where it appears whole or not at all.

    `base` is where its base model is, if that is no longer where the run found it.
    """
    model, layout = saved.outline, PeftLayout(saved.adapter.rank, saved.adapter.scale)
    with new_folder(folder) as partial:
        try:
            modules = place_changes(model, changes_of(saved.adapter, model.graph), layout)
            tensors = layout.tensors()
        except ModelError as error:
            raise ModelError(
                f"{model.name} cannot be exported as an adapter: {error}. Its checkpoint has it merged in"
            ) from None
        config = layout.config(modules)
        if model.origin or isinstance(model.architecture, ModelConfig):
            name, revision = _name_of_base(saved, base, folder, partial)
            config |= {"task_type": "CAUSAL_LM", "base_model_name_or_path": name, "revision": revision}
        elif base:
            raise ModelError(f"--base cannot be used, because {model.name} is for a module of your own")
        write_safetensors(partial / ADAPTER_WEIGHTS[0], tensors, {"format": "pt"})
        write_text_settings(model, partial)
        (partial / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="ascii")


def _name_of_base(
    saved: SavedAdapter, given: str | None, folder: Path, partial: Path
) -> tuple[str, str | None]:
    """What transformers can load the base by, and its revision. Any other base is exported with it."""
    location = location_of(given) if given else saved.base.location
    is_pretrained = _is_pretrained(location, must_exist=bool(given))
    if is_pretrained and not Path(location).is_absolute():
        name, _, revision = (given or saved.base.pinned).partition("@")
        return name, revision or None
    if is_pretrained and given:  # It cannot be checked, since an export lays the weights out another way.
        return location, None
    _, model = saved.base.load([location], option="--base")
    if is_pretrained:
        return location, None
    export_folder(replace(model, name=f"the base of {saved.outline.name}"), partial / BASE_FOLDER)
    log.info("The base is not a Hugging Face folder, so it is exported too, as %s.", folder / BASE_FOLDER)
    return str(folder.absolute() / BASE_FOLDER), None


def _is_pretrained(location: str, must_exist: bool) -> bool:
    """Whether it is a folder or a hub name of a whole model."""
    try:
        files = find_files(location, ImportSettings())
    except ModelError as error:
        if must_exist or Path(location).is_absolute() or location.endswith(FILE_SUFFIXES):
            raise ModelError(
                f"the adapter's base model, {location}, cannot be found: {error}. "
                "Give --base the place where it is now"
            ) from None
        return True  # The hub may be out of reach, and the name is all that is needed.
    return isinstance(files, PretrainedFolder) and not files.adapter
