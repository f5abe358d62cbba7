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
from gptserve_model.training import starting
from gptserve_model.training.data.texts import is_pipe
from gptserve_model.training.feeds import TextFeed, feed_for
from gptserve_model.training.inputs import find_inputs
from gptserve_model.training.limits import explaining_out_of_memory
from gptserve_model.training.process_group import ProcessGroup, join_process_group
from gptserve_model.training.recipe import AnyCorpus
from gptserve_model.training.saving.metrics_log import MetricsLog, Report
from gptserve_model.training.saving.run_files import RunFiles, claim_run_files
from gptserve_model.training.saving.state import State, state_path
from gptserve_model.training.settings import TrainSettings
from gptserve_model.training.stepping import Stepper
from gptserve_model.training.validation import Validator
from gptserve_model.weights import Weights

log = logging.getLogger(__name__)

# Both were set by hand.
SAVE_SECONDS = 300  # This is the most work that a crash may lose.
DRAW_SECONDS = 60  # The picture takes as long as many small steps, so it is seldom drawn.
# With a budget in time, pauses take at most a sixth of it. Unchecked, they took two thirds for GPT-2.
TRAINING_SECONDS_PER_PAUSE_SECOND = 5


@dataclass(frozen=True)
class Result:
    """Where a run ended. The loss is the best model's over all held-out text, or None after a stop."""

    step: int
    seconds: float
    validation_loss: float | None


def train(
    texts: Sequence[Path],
    out: Path,
    settings: TrainSettings,
    resume: bool = False,
    on_report: Callable[[Report], None] = lambda _: None,
    stop: threading.Event | None = None,
    on_start: Callable[[], None] = lambda: None,
    overwrite: bool = False,
    clock: Callable[[], float] = time.monotonic,
) -> Result | None:
    """Train until the budget is spent or `stop` is set. Only the leader gets reports and a result."""
    with join_process_group(choose_device(settings.device)) as group, ExitStack() as claim:
        claim.enter_context(explaining_out_of_memory())
        files = None
        with group.failing_together():
            sources = find_inputs(texts, out, settings, resume)
            pipe = next(filter(is_pipe, sources.inputs), None) if group.size > 1 else None
            if pipe:
                raise TextError(f"{pipe} is a pipe, which only one process can read; save the text to a file")
            if group.is_leader:
                files = claim.enter_context(claim_run_files(out, sources, settings, resume, overwrite, clock))
        start = starting.resume if resume and state_path(out).exists() else starting.begin
        state, corpus = start(sources, out, settings, group)
        run = Run(state, corpus, group, files, clock)
        with group.failing_together(), explaining_out_of_memory():
            run.prepare()
        on_start()
        return run.train(on_report, stop or threading.Event())


class Run:
    """One training run. The leader, which alone has `files`, also evaluates and saves."""

    def __init__(
        self,
        state: State,
        corpus: AnyCorpus,
        group: ProcessGroup,
        files: RunFiles | None,
        clock: Callable[[], float],
    ) -> None:
        self._state = state
        self._corpus = corpus
        self._group = group
        self._files = files
        self._clock = clock
        self._status = state.status
        self._recipe = state.status.recipe
        self._next_pause_seconds = 0.0  # By this time, enough training will have followed the last pause.
        self._feed = feed_for(corpus, state, group.device)
        self._stepper = Stepper(state, self._feed, group, clock)
        self._validator = Validator(state, self._feed, corpus.sample_prompt, group.device)

    def prepare(self) -> None:
        """Compile, take over the run's files and make the first save, which shows a full disk at once."""
        state, files = self._state, self._files
        if self._recipe.progress(self._status.step, self._status.seconds) < 1:
            self._stepper.warm_up()
        if not files:
            return
        files.take_over(state)
        if state.manifest.kept and self._status.settings.init and not self._status.step:
            state.manifest.initial_loss = min(self._loss_to_beat, self._quick_loss())
        # The best model is written again: the file may be missing, or from the evaluation at an early stop.
        files.save(state, state.best)
        self._announce()

    def _announce(self) -> None:
        model, recipe = self._state.model, self._recipe
        budget = [
            f"{recipe.steps} steps" if recipe.steps else "",
            f"{recipe.minutes} minutes" if recipe.minutes else "",
        ]
        sequences = f"x {recipe.context} tokens" if isinstance(self._feed, TextFeed) else "conversations"
        log.info(
            "Training %.2fM parameters on %s tokens for %s: %d %s a step, in %s on %s.",
            (self._state.adapter or model).parameters / 1e6, f"{self._corpus.training_tokens:,}",
            " or ".join(filter(None, budget)), recipe.batch, sequences,
            "bfloat16" if recipe.bfloat16 else "float32", self._group.device.type,
        )  # fmt: skip

    def train(self, on_report: Callable[[Report], None], stop: threading.Event) -> Result | None:
        """Take steps, and evaluate and save when it is due, until the budget is spent or `stop` is set."""
        status, recipe, group, files = self._status, self._recipe, self._group, self._files
        progress = recipe.progress(status.step, status.seconds)
        metrics = self._catch_up(files, progress, on_report) if files else None
        origin = self._now() - status.seconds
        saved_at = drawn_at = status.seconds
        stopping = 0.0

        while progress < 1 and not stopping:
            loss = self._stepper.step(status.step, progress)
            # Only the leader's clock counts, so that all processes end at the same step.
            seconds = self._now() - origin if group.is_leader else 0.0
            loss, status.seconds, stopping = group.all_reduce(loss, seconds, stop.is_set())
            if not math.isfinite(loss):
                saved = (
                    f"; {files.out} holds the best model of this run" if files and self._state.best else ""
                )
                raise GptserveError(
                    f"the loss stopped being finite at step {status.step + 1}{saved}. "
                    "Try a lower --learning-rate"
                )
            status.step += 1
            progress = recipe.progress(status.step, status.seconds)
            if not (files and metrics):
                continue

            report = Report(status.step, progress, status.seconds, self._tokens, loss)
            due = self._evaluation_is_due(progress)
            best = None
            if due or stopping:
                # A kill may follow a stop sooner than a large model's evaluation ends. An adapter's state is
                # small, so it is always saved first, for a stop that comes during the evaluation.
                if stopping or self._state.adapter:
                    status.unevaluated = report if due else None
                    files.save_state(self._state)
                report, best = self._evaluate(report, scheduled=due)
            metrics.add(report)
            if due or stopping or status.seconds > saved_at + SAVE_SECONDS:
                files.save(self._state, best)
                saved_at = status.seconds
                pause = self._now() - origin - status.seconds
                self._next_pause_seconds = status.seconds + (1 + TRAINING_SECONDS_PER_PAUSE_SECOND) * pause
            if due and status.seconds > drawn_at + DRAW_SECONDS:
                metrics.draw()
                drawn_at = status.seconds
            on_report(report)

        if not (files and metrics):
            return None
        files.finish()
        metrics.draw()
        if progress < 1:
            return Result(status.step, status.seconds, None)
        self._conclude(files)
        return Result(status.step, status.seconds, self._validator.final_loss(stop))

    def _catch_up(self, files: RunFiles, progress: float, on_report: Callable[[Report], None]) -> MetricsLog:
        """Open the log. If the run was killed during an evaluation, make that evaluation now."""
        status = self._status
        if not status.unevaluated:
            return MetricsLog(files.out, status.step)
        metrics = MetricsLog(files.out, status.step - 1)
        report, best = self._evaluate(replace(status.unevaluated, progress=progress), scheduled=True)
        metrics.add(report)
        files.save(self._state, best)
        on_report(report)
        return metrics

    def _now(self) -> float:
        """The time on a clock that stands still while the model compiles."""
        return self._clock() - self._stepper.compile_seconds

    @property
    def _tokens(self) -> int:
        return self._feed.tokens_in(self._status.step * self._recipe.batch)

    def _evaluation_is_due(self, progress: float) -> bool:
        status, evaluations = self._status, self._validator.evaluations
        due = int(progress * evaluations) > int(status.evaluated_at * evaluations)
        if not self._recipe.minutes or progress == 1:
            return due
        # Evaluating and saving a large model could use up most of a budget in time.
        warmed = self._tokens >= self._validator.min_trained_tokens
        return due and warmed and status.seconds >= self._next_pause_seconds

    def _evaluate(self, report: Report, scheduled: bool) -> tuple[Report, Weights | None]:
        """Add a validation loss and a sample to the report, and return the weights too if they are the best.

        The evaluation at an early stop is not `scheduled`. It leaves the state alone, so that a resumed run
        ends as an unbroken one would.
        """
        state, status, validator = self._state, self._status, self._validator
        trained = report.tokens / max(1, report.progress * validator.evaluations)
        windows = status.validation_windows or validator.sequences_for(trained)
        loss, sample = validator.loss(windows), validator.sample(trained, report.progress == 1)
        best = None
        saved = loss < (math.inf if status.best_loss is None else status.best_loss)
        if saved:
            best = {name: weight.detach().to("cpu", copy=True) for name, weight in state.trained.items()}
            if scheduled:
                state.best, status.best_loss = best, loss
        if scheduled:
            status.evaluated_at, status.validation_windows = report.progress, windows
            status.unevaluated = None
        finite_loss = loss if math.isfinite(loss) else None
        return replace(report, validation_loss=finite_loss, sample=sample, saved=saved), best

    def _conclude(self, files: RunFiles) -> None:
        """Remove the backups if the run has ended well. One that has diverged to a finite loss has not."""
        if not self._state.best:
            raise GptserveError(
                "the validation loss was never finite, so nothing was saved; lower --learning-rate"
            )
        if self._has_improved():
            files.discard_backups()
        else:
            log.warning("The model is no better than it began. Try a lower --learning-rate, or more text.")

    def _has_improved(self) -> bool:
        """Whether the best model beats the first. Only a run with backups or an adapter can tell."""
        state = self._state
        if state.manifest.kept:
            return self._quick_loss(state.best) < self._loss_to_beat
        return not state.adapter or self._validator.adapter_beats_base()

    @property
    def _loss_to_beat(self) -> float:
        """The loss of the model from --init, or else that of a uniform distribution over the vocabulary."""
        initial_loss = self._state.manifest.initial_loss
        return math.log(self._state.model.graph.vocab_size) if initial_loss is None else initial_loss

    def _quick_loss(self, trained: Weights | None = None) -> float:
        return self._validator.loss(self._validator.sequences_for(), trained)
