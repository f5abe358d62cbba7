"""The state that a run starts from: new weights, another model's, or its own earlier state."""

import logging
from pathlib import Path

from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import flag
from gptserve_model.loading import load_without_options
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import Sources
from gptserve_model.training.limits import check_step_fits
from gptserve_model.training.process_group import Team
from gptserve_model.training.recipe import SHAPE_FIELDS, has_bfloat16, new_model, plan
from gptserve_model.training.saving.state import Position, State, state_path
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)
MAY_CHANGE = ("steps", "minutes", "accumulate", "device")


def begin(sources: Sources, out: Path, settings: TrainSettings, team: Team) -> tuple[State, Corpus]:
    if settings.vocab_size and settings.tokenizer != "bpe":
        raise GptserveError("--vocab-size is for --tokenizer bpe")
    if settings.init:
        if given := [name for name in SHAPE_FIELDS if getattr(settings, name)]:
            raise GptserveError(f"{flag(given[0])} cannot be changed in a model from --init")
        model = load_without_options(settings.init)
        if model.tokenizer is None:
            raise GptserveError(f"{settings.init} has no tokenizer, so it cannot be trained on text")
        corpus = Corpus(sources, settings, model.info)
    else:
        corpus = Corpus(sources, settings)
        model = new_model(out.stem, settings, corpus, team.device)
    recipe = plan(settings, model, corpus, team.device.type, team.size)
    check_step_fits(model.config, recipe.batch, recipe.context, recipe.accumulate, team)
    return State(
        model, Position(settings=settings, recipe=recipe, corpus_digest=corpus.digest), {}, {}
    ), corpus


def resume(sources: Sources, out: Path, settings: TrainSettings, team: Team) -> tuple[State, Corpus]:
    """Options may be left out or repeated. Only the budget and the use of the machine may differ."""
    state = State.load(state_path(out))
    position, given = state.position, settings.model_dump(exclude_unset=True)
    for name, value in given.items():
        if name not in MAY_CHANGE and value != (before := getattr(position.settings, name)):
            was = "was left out" if before is None else f"was {before}"
            raise GptserveError(f"{flag(name)} {was} in the run that is being resumed, and cannot change")
    corpus = Corpus(sources, position.settings, state.model.info if position.settings.init else None)
    if corpus.digest != position.corpus_digest:
        raise GptserveError(f"{corpus.name} is not the text that {state_path(out)} was trained on")

    changes = {"accumulate": settings.accumulate} if settings.accumulate else {}
    budget = (
        {"steps": settings.steps, "minutes": settings.minutes} if settings.steps or settings.minutes else {}
    )
    precision = (
        {"bfloat16": False}
        if position.settings.precision == "auto" and not has_bfloat16(team.device.type)
        else {}
    )
    position.recipe = position.recipe.model_copy(update={**changes, **budget, **precision})
    if position.recipe.batch < team.size:
        raise GptserveError(
            f"a batch of {position.recipe.batch} cannot be shared among {team.size} processes"
        )
    position.evaluated_at = min(
        position.evaluated_at, position.recipe.progress(position.step, position.seconds)
    )
    log.info("Resuming after step %d.", position.step)
    return state, corpus
