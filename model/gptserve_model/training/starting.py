"""The state that a run starts from: new weights, another model's, or its own earlier state."""

import logging
from pathlib import Path

import torch

from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import flag
from gptserve_model.loading import load_without_options
from gptserve_model.model import Model
from gptserve_model.training.chat_runs import conversation_files, new_for_chat, tuned_for_chat
from gptserve_model.training.data.conversations.corpus import ConversationCorpus, ConversationFiles
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import Sources, open_sources
from gptserve_model.training.limits import check_step_fits
from gptserve_model.training.lora.attaching import adapter_for, check_lora_options
from gptserve_model.training.lora.base import Base
from gptserve_model.training.new_model import SHAPE_FIELDS, new_model
from gptserve_model.training.parameters import parameters_of
from gptserve_model.training.process_group import ProcessGroup
from gptserve_model.training.recipe import AnyCorpus, has_bfloat16, make_recipe
from gptserve_model.training.saving.state import RunStatus, State, state_path
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)
CHANGEABLE_ON_RESUME = ("steps", "minutes", "accumulate", "device", "sample_prompt")


def begin(
    sources: Sources, out: Path, settings: TrainSettings, group: ProcessGroup
) -> tuple[State, AnyCorpus]:
    """The state of a new run, from random weights or from the model that --init names."""
    check_lora_options(settings)
    if settings.vocab_size and settings.tokenizer != "bpe":
        raise GptserveError("--vocab-size is for --tokenizer bpe")
    if settings.init:
        if given := [name for name in SHAPE_FIELDS if getattr(settings, name)]:
            raise GptserveError(f"{flag(given[0])} cannot be changed in a model from --init")
        model = load_without_options(settings.init)
        if model.tokenizer is None:
            raise GptserveError(f"{settings.init} has no tokenizer, so it cannot be trained on text")
        if not parameters_of(model.graph).names:
            raise GptserveError(f"{settings.init} has no parameters that training could change")
        model, corpus = _tuned(sources, settings, model)
    else:
        model, corpus = _new(sources, settings, out.stem, group.device)
    adapter = adapter_for(model, settings)
    base = Base.of(settings.init, model) if adapter and settings.init else None
    recipe = make_recipe(settings, model, corpus, group.device.type, group.size)
    check_step_fits(model, recipe, adapter is not None, isinstance(corpus, Corpus), group)
    status = RunStatus(settings=settings, recipe=recipe, corpus_digest=corpus.digest)
    if isinstance(corpus, ConversationCorpus):
        status.chat_date = corpus.today
    return State(model, status, moments={}, best={}, adapter=adapter, base=base), corpus


def _tuned(sources: Sources, settings: TrainSettings, model: Model) -> tuple[Model, AnyCorpus]:
    with open_sources(sources, settings) as opened:
        if files := conversation_files(sources, opened, settings, bool(model.defaults.chat_template)):
            return tuned_for_chat(files, settings, model)
        return model, Corpus(sources, settings, model.info, opened)


def _new(
    sources: Sources, settings: TrainSettings, name: str, device: torch.device
) -> tuple[Model, AnyCorpus]:
    with open_sources(sources, settings) as opened:
        if files := conversation_files(sources, opened, settings):
            return new_for_chat(files, settings, name, device)
        corpus = Corpus(sources, settings, opened=opened)
    return new_model(name, settings, corpus, device, corpus.defaults), corpus


def _corpus_again(sources: Sources, state: State) -> AnyCorpus:
    """A run reads its files as it did at first, with the template that its model was saved with."""
    settings, today = state.status.settings, state.status.chat_date
    if today is None:
        has_given_tokenizer = settings.init or settings.named_tokenizer
        return Corpus(sources, settings, state.model.info if has_given_tokenizer else None)
    with open_sources(sources, settings) as opened:
        return ConversationCorpus(ConversationFiles.of(sources, opened), settings, state.model.info, today)


def resume(
    sources: Sources, out: Path, settings: TrainSettings, group: ProcessGroup
) -> tuple[State, AnyCorpus]:
    """The saved state of a run. Options may be left out or repeated, and only CHANGEABLE_ON_RESUME differ."""
    state = State.load(state_path(out), settings.init)
    status = state.status
    # A LoRA run's base has just been checked by its weights, so it may have another name by now.
    changeable = [*CHANGEABLE_ON_RESUME, "init"] if state.adapter else [*CHANGEABLE_ON_RESUME]
    if status.settings.validation_file:  # Its tokens are compared below, so it may have been moved.
        changeable.append("validation_file")
    for name, value in settings.model_dump(exclude_unset=True).items():
        before = getattr(status.settings, name)
        if name not in changeable and value != before:
            was = "was left out" if before is None else f"was {before}"
            if name == "chat_template" and before:
                was = "held another template"
            raise GptserveError(f"{flag(name)} {was} in the run that is being resumed, and cannot change")
    renewed = {
        name: value for name in ("sample_prompt", "validation_file") if (value := getattr(settings, name))
    }
    status.settings = status.settings.model_copy(update=renewed)
    corpus = _corpus_again(sources, state)
    if corpus.digest != status.corpus_digest:
        validation = sources.validation_name
        also = f", or {validation} is not the text that it was validated on" if validation else ""
        raise GptserveError(f"{corpus.name} is not the text that {state_path(out)} was trained on{also}")

    changes: dict[str, object] = {}
    if settings.accumulate:
        changes["accumulate"] = settings.accumulate
        status.settings = status.settings.model_copy(update={"accumulate": settings.accumulate})
    if settings.steps or settings.minutes:
        changes |= {"steps": settings.steps, "minutes": settings.minutes}
    if status.settings.precision == "auto" and not has_bfloat16(group.device.type):
        changes["bfloat16"] = False
    status.recipe = status.recipe.model_copy(update=changes)
    if status.recipe.batch < group.size:
        raise GptserveError(f"a batch of {status.recipe.batch} cannot be shared among {group.size} processes")
    status.evaluated_at = min(status.evaluated_at, status.recipe.progress(status.step, status.seconds))
    log.info("Resuming after step %d.", status.step)
    return state, corpus
