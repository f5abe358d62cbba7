"""Gives a new run the adapter that its options ask for."""

import logging

from gptserve_model.errors import GptserveError
from gptserve_model.model import Model
from gptserve_model.training.lora.adapter import Adapter, new_adapter
from gptserve_model.training.lora.targets import targets_of
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)

ALPHA_PER_RANK = 2  # This is the usual choice.


def check_lora_options(settings: TrainSettings) -> None:
    """Refuse, before anything is loaded, options that make no sense together."""
    if settings.lora_alpha and not settings.lora:
        raise GptserveError("--lora-alpha is for a run with --lora RANK")
    if settings.lora and not settings.init:
        raise GptserveError(
            "--lora adapts a model that is trained already; name one with --init, "
            "or leave --lora out to train a new one"
        )


def adapter_for(model: Model, settings: TrainSettings) -> Adapter | None:
    """A new adapter for the model from --init, or None if the whole model is to be trained."""
    if not (rank := settings.lora):
        return None
    targets = targets_of(model.graph)
    if not targets.adapted:
        raise GptserveError(
            f"{settings.init} has no matrix in its layers that LoRA could adapt; "
            "leave --lora out to fine-tune all of it"
        )
    # A gate that is narrower than the rank is common, and gets the full rank, as it does in peft.
    if rank > (most := max(min(view.rows, view.columns) for view in targets.adapted)):
        raise GptserveError(f"--lora {rank} is more than the rank of any matrix in {settings.init}, {most}")
    if names := list(dict.fromkeys(view.name for view in targets.entangled)):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        log.warning("LoRA leaves out matrices that the model also reads another way: %s%s.", names[0], more)
    return new_adapter(targets.adapted, rank, settings.lora_alpha or ALPHA_PER_RANK * rank, settings.seed)
