"""The training loop."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from gptserve_model.devices import choose_device
from gptserve_model.errors import GptserveError, TextError
from gptserve_model.model import Model
from gptserve_model.training import starting
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.data.texts import is_pipe
from gptserve_model.training.evaluation import mean_loss, sample_text, spread_loss
from gptserve_model.training.process_group import Team, join_team
from gptserve_model.training.saving.journal import Journal, Report
from gptserve_model.training.saving.run_files import RunFiles, claim_run_files, without_own_files
from gptserve_model.training.saving.state import State, state_path
from gptserve_model.training.settings import TrainSettings
from gptserve_model.training.stepping import Stepper

log = logging.getLogger(__name__)

EVALUATIONS, EVALUATIONS_IF_SHORT = 10, 4  # short is under half a minute
SAVE_SECONDS, DRAW_SECONDS = 300, 60
# Evaluations are sized to cost a few percent of the training between them.
TOKENS_PER_VALIDATED, TOKENS_PER_SAMPLED = 12, 4000
TRAINING_PER_PAUSE = 5
LEAST_VALIDATED, SAMPLED = 4096, range(24, 200)


@dataclass(frozen=True)
class Result:
    """Where a run ended."""

    step: int
    seconds: float
    validation_loss: float | None  # of the best model, over all that was held out; None if stopped early


def train(
    texts: Sequence[Path],
    out: Path,
    settings: TrainSettings,
    resume: bool = False,
    on_report: Callable[[Report], None] = lambda _: None,
    stop: threading.Event | None = None,
    on_start: Callable[[], None] = lambda: None,
    overwrite: bool = False,
) -> Result | None:
    """Train until the budget is spent or `stop` is set. Only the leader gets reports and a result."""
    with join_team(choose_device(settings.device)) as team, ExitStack() as claim:
        files = None
        with team.together():
            sources = find_sources(without_own_files(texts, out) if resume else texts)
            if team.size > 1 and (pipe := next(filter(is_pipe, sources.files), None)):
                raise TextError(f"{pipe} is a pipe, which only one process can read; save the text to a file")
            if team.leads:
                files = claim.enter_context(claim_run_files(out, sources, settings.init, resume, overwrite))
        start = starting.resume if resume and state_path(out).exists() else starting.begin
        state, corpus = start(sources, out, settings, team)
        run = Run(state, corpus, team, files)
        with team.together():
            run.prepare()
        on_start()
        return run.train(on_report, stop or threading.Event())


class Run:
    """Takes the steps. The leader, which alone has `files`, also evaluates and saves."""

    def __init__(self, state: State, corpus: Corpus, team: Team, files: RunFiles | None) -> None:
        self._state, self._corpus, self._team, self._files = state, corpus, team, files
        self._position, self._recipe = state.position, state.position.recipe
        short = self._recipe.minutes and self._recipe.minutes < 0.5
        self._evaluations = EVALUATIONS_IF_SHORT if short else EVALUATIONS
        self._affordable_at = 0.0  # in seconds: when the last pause will have been earned back
        self._stepper = Stepper(state, corpus, team)
        self._validation = corpus.validation.to(team.device)

    def prepare(self) -> None:
        """Take over the run's files and make the first save, so that a disk with no room shows at once."""
        state, files = self._state, self._files
        if not files:
            return
        files.take_over(state)
        if state.ledger.kept and self._position.settings.init and not self._position.step:
            state.ledger.initial_loss = min(self._loss_to_beat, self._quick_loss(state.model))
        # The checkpoint may be missing, or from an evaluation that left no mark on the state.
        files.save(state, state.best_model() if state.best else None)
        self._announce()

    def _announce(self) -> None:
        model, recipe = self._state.model, self._recipe
        budget = [
            f"{recipe.steps} steps" if recipe.steps else "",
            f"{recipe.minutes} minutes" if recipe.minutes else "",
        ]
        log.info(
            "Training %.2fM parameters on %s tokens for %s: %d x %d tokens a step, in %s on %s.",
            model.parameters / 1e6, f"{self._corpus.training_tokens:,}",
            " or ".join(filter(None, budget)), recipe.batch, recipe.context,
            "bfloat16" if recipe.bfloat16 else "float32", self._team.device.type,
        )  # fmt: skip

    def train(self, on_report: Callable[[Report], None], stop: threading.Event) -> Result | None:
        position, recipe, team, files = self._position, self._recipe, self._team, self._files
        journal = Journal(files.out, position.step) if files else None
        origin, saved_at, drawn_at = time.monotonic() - position.seconds, position.seconds, position.seconds
        progress, stopping = recipe.progress(position.step, position.seconds), 0.0

        while progress < 1 and not stopping:
            loss = self._stepper.step(position.step, progress)
            seconds = time.monotonic() - origin if team.leads else 0.0
            loss, position.seconds, stopping = team.total(loss, seconds, stop.is_set())
            if not math.isfinite(loss):
                saved = (
                    f"; {files.out} holds the best model of this run" if files and self._state.best else ""
                )
                raise GptserveError(
                    f"the loss stopped being finite at step {position.step + 1}{saved}. "
                    "Try a lower --learning-rate"
                )
            position.step += 1
            progress = recipe.progress(position.step, position.seconds)
            if not (files and journal):
                continue

            report = Report(position.step, progress, position.seconds, self._tokens, loss)
            due, best = self._evaluation_is_due(progress), None
            if due or stopping:
                report, best = self._evaluate(report, scheduled=due)
            journal.add(report)
            if due or stopping or position.seconds > saved_at + SAVE_SECONDS:
                files.save(self._state, best)
                saved_at = position.seconds
                pause = time.monotonic() - origin - position.seconds
                self._affordable_at = position.seconds + (1 + TRAINING_PER_PAUSE) * pause
            if due and position.seconds > drawn_at + DRAW_SECONDS:
                journal.draw()
                drawn_at = position.seconds
            on_report(report)

        if not (files and journal):
            return None
        journal.draw()
        files.finish()
        return Result(position.step, position.seconds, self._conclude(files) if progress == 1 else None)

    @property
    def _tokens(self) -> int:
        return self._position.step * self._recipe.batch * self._recipe.context

    def _evaluation_is_due(self, progress: float) -> bool:
        position = self._position
        due = int(progress * self._evaluations) > int(position.evaluated_at * self._evaluations)
        if not self._recipe.minutes or progress == 1:
            return due
        # Evaluating and saving a large model could use up most of a budget in time.
        warmed = self._tokens >= TRAINING_PER_PAUSE * LEAST_VALIDATED
        return due and warmed and position.seconds >= self._affordable_at

    def _evaluate(self, report: Report, scheduled: bool) -> tuple[Report, Model | None]:
        """Also returns the model if it is the best so far. Only a scheduled evaluation marks the state."""
        state, position, context = self._state, self._position, self._recipe.context
        between = self._tokens / max(1, report.progress * self._evaluations)
        windows = position.validation_windows or math.ceil(
            max(LEAST_VALIDATED, between / TOKENS_PER_VALIDATED) / context
        )
        length = min(max(int(between / TOKENS_PER_SAMPLED), SAMPLED.start), SAMPLED.stop)
        with self._stepper.precision():
            loss = spread_loss(state.model, self._validation, context, windows)
            sample = sample_text(state.model, self._validation[: min(context, 16)], length)
        best = None
        if saved := loss < (math.inf if position.best_loss is None else position.best_loss):
            weights = {
                name: weight.detach().to("cpu", copy=True) for name, weight in state.model.weights.items()
            }
            best = replace(state.model, weights=weights)
            if scheduled:
                state.best, position.best_loss = weights, loss
        if scheduled:
            position.evaluated_at, position.validation_windows = report.progress, windows
        finite_loss = loss if math.isfinite(loss) else None
        return replace(report, validation_loss=finite_loss, sample=sample, saved=saved), best

    def _conclude(self, files: RunFiles) -> float:
        """The best model's loss. A run can also diverge to a finite loss, and then it has not ended well."""
        if not self._state.best:
            raise GptserveError(
                "the validation loss was never finite, so nothing was saved; lower --learning-rate"
            )
        weights = {name: weight.to(self._team.device) for name, weight in self._state.best.items()}
        best = replace(self._state.model, weights=weights)
        if self._state.ledger.kept:
            if self._quick_loss(best) < self._loss_to_beat:
                files.discard_kept()
            else:
                log.warning(
                    "The model is no better than it began. Try a lower --learning-rate, or more text."
                )
        return mean_loss(best.config, weights, self._validation, self._recipe.context)

    @property
    def _loss_to_beat(self) -> float:
        """That of the model from --init, or else of an even guess."""
        initial_loss = self._state.ledger.initial_loss
        return math.log(self._state.model.config.vocab_size) if initial_loss is None else initial_loss

    def _quick_loss(self, model: Model) -> float:
        context = self._recipe.context
        return spread_loss(model, self._validation, context, math.ceil(LEAST_VALIDATED / context))
