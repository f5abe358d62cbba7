"""The training loop."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gptserve_model.checkpoint import save_checkpoint
from gptserve_model.devices import choose_device
from gptserve_model.errors import GptserveError
from gptserve_model.training import starting
from gptserve_model.training.data import Corpus
from gptserve_model.training.evaluation import mean_loss, sample_text, spread_loss
from gptserve_model.training.journal import Journal, Report
from gptserve_model.training.settings import TrainSettings
from gptserve_model.training.state import State, state_path
from gptserve_model.training.stepping import Stepper
from gptserve_model.training.team import Team, join_team

log = logging.getLogger(__name__)

EVALUATIONS, EVALUATIONS_IF_SHORT = 10, 4  # short is under half a minute
SAVE_SECONDS, DRAW_SECONDS = 300, 60
# Evaluations are sized to cost a few percent of the training between them.
TOKENS_PER_VALIDATED, TOKENS_PER_SAMPLED = 12, 4000
TRAINING_PER_PAUSE = 5
LEAST_VALIDATED, SAMPLED = 4096, range(24, 200)


@dataclass(frozen=True)
class Result:
    step: int
    seconds: float
    validation_loss: float | None  # of the best model, over all that was held out; None if stopped early


def train(
    sources: Sequence[Path],
    out: Path,
    settings: TrainSettings,
    resume: bool = False,
    on_report: Callable[[Report], None] = lambda _: None,
    stop: threading.Event | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> Result | None:
    """Train until the budget is spent or `stop` is set. Only the leader gets reports and a result."""
    with join_team(choose_device(settings.device)) as team:
        start = starting.resume if resume and state_path(out).exists() else starting.begin
        state, corpus = start(sources, out, settings, team)
        run = Run(state, corpus, team, out)
        if team.leads:
            run.announce()
        on_start()
        return run.train(on_report, stop or threading.Event())


class Run:
    def __init__(self, state: State, corpus: Corpus, team: Team, out: Path) -> None:
        self._state, self._corpus, self._team, self._out = state, corpus, team, out
        self._position, self._recipe = state.position, state.position.recipe
        short = self._recipe.minutes and self._recipe.minutes < 0.5
        self._evaluations = EVALUATIONS_IF_SHORT if short else EVALUATIONS
        self._affordable_at = 0.0  # in seconds: when the last pause will have been earned back
        self._stepper = Stepper(state, corpus, team)
        self._validation = corpus.validation.to(team.device)

    def announce(self) -> None:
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
        position, recipe, team = self._position, self._recipe, self._team
        journal = Journal(self._out, position.step) if team.leads else None
        if journal and self._state.best:  # the file may be from after the state was saved
            save_checkpoint(self._state.best_model(), self._out)
        elif journal:
            self._state.save(state_path(self._out))
        origin, saved_at, drawn_at = time.monotonic() - position.seconds, position.seconds, position.seconds
        progress, stopping = recipe.progress(position.step, position.seconds), 0.0

        while progress < 1 and not stopping:
            loss = self._stepper.step(position.step, progress)
            seconds = time.monotonic() - origin if team.leads else 0.0
            loss, position.seconds, stopping = team.total(loss, seconds, stop.is_set())
            if not math.isfinite(loss):
                kept = (
                    f"{self._out} holds the best model from before"
                    if self._state.best
                    else "nothing was saved"
                )
                raise GptserveError(
                    f"the loss stopped being finite at step {position.step + 1}; {kept}. "
                    "Try a lower --learning-rate"
                )
            position.step += 1
            progress = recipe.progress(position.step, position.seconds)
            if not journal:
                continue

            report = Report(position.step, progress, position.seconds, self._tokens, loss)
            due = self._evaluation_is_due(progress)
            if due or stopping:
                report = self._evaluate(report, scheduled=due)
            journal.add(report)
            if due or stopping or position.seconds > saved_at + SAVE_SECONDS:
                self._state.save(state_path(self._out))
                saved_at = position.seconds
                pause = time.monotonic() - origin - position.seconds
                self._affordable_at = position.seconds + (1 + TRAINING_PER_PAUSE) * pause
            if due and position.seconds > drawn_at + DRAW_SECONDS:
                journal.draw()
                drawn_at = position.seconds
            on_report(report)

        if not journal:
            return None
        journal.draw()
        return Result(position.step, position.seconds, self._final_loss() if progress == 1 else None)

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

    def _evaluate(self, report: Report, scheduled: bool) -> Report:
        """Save the model if it is the best so far. An unscheduled evaluation leaves no mark on the state."""
        state, position, context = self._state, self._position, self._recipe.context
        between = self._tokens / max(1, report.progress * self._evaluations)
        windows = position.validation_windows or math.ceil(
            max(LEAST_VALIDATED, between / TOKENS_PER_VALIDATED) / context
        )
        length = min(max(int(between / TOKENS_PER_SAMPLED), SAMPLED.start), SAMPLED.stop)
        with self._stepper.precision():
            loss = spread_loss(state.model, self._validation, context, windows)
            sample = sample_text(state.model, self._validation[: min(context, 16)], length)
        if saved := loss < (math.inf if position.best_loss is None else position.best_loss):
            weights = {
                name: weight.detach().to("cpu", copy=True) for name, weight in state.model.weights.items()
            }
            save_checkpoint(replace(state.model, weights=weights), self._out)
            if scheduled:
                state.best, position.best_loss = weights, loss
        if scheduled:
            position.evaluated_at, position.validation_windows = report.progress, windows
        return replace(
            report, validation_loss=loss if math.isfinite(loss) else None, sample=sample, saved=saved
        )

    def _final_loss(self) -> float:
        if not self._state.best:
            raise GptserveError(
                "the validation loss was never finite, so nothing was saved; lower --learning-rate"
            )
        weights = {name: weight.to(self._team.device) for name, weight in self._state.best.items()}
        return mean_loss(self._state.model.config, weights, self._validation, self._recipe.context)
