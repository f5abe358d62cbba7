"""Measures a run on its held-out data, at a cost that stays small beside the training."""

import logging
import math
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile

import torch

from gptserve_model.training.evaluation import total_loss
from gptserve_model.training.feeds import ConversationFeed, Feed
from gptserve_model.training.passes.loss import Batch, Loss, loss_count
from gptserve_model.training.sampling import sample_text
from gptserve_model.training.saving.state import State
from gptserve_model.training.stepping import precision
from gptserve_model.weights import Weights

log = logging.getLogger(__name__)

# All of these were set by hand. A run has enough evaluations to draw a curve, and a short one has fewer.
EVALUATION_COUNT = 10
SHORT_RUN_EVALUATION_COUNT = 4
SHORT_RUN_MINUTES = 0.5
# An evaluation is sized to cost a few percent of the training since the last one.
TRAINED_PER_VALIDATION_TOKEN = 12
TRAINED_PER_SAMPLE_TOKEN = 4000
GPU_TRAINED_PER_SAMPLE_TOKEN = 100_000  # There, Python takes as long over one token as over a whole step.
MIN_VALIDATION_TOKENS = 4096  # With fewer, noise would choose the best model.
MIN_SAMPLE_TOKENS, MAX_SAMPLE_TOKENS = 24, 200  # A sample is from a few words to a few lines long.
# From this size on, even the smallest evaluation takes a CPU a tenth of a second, so a short run has fewer.
LARGE_PARAMETERS = 500_000
MIN_TRAINED_PER_VALIDATION_TOKEN = 5
SAMPLE_COST_TOKENS = 1024  # A sample and a save take about as long as validating on this many.
# Two models are compared on the same tokens, so even on this few, such a ratio of losses is seldom noise.
GLANCE_TOKENS, CLEAR_GAIN = 384, 0.97
LONG_EVALUATION_WORK = 3 * 10**12  # This is parameters times tokens, and is a noticeable wait on a CPU.


class Validator:
    """Says how many evaluations a run has, and makes their losses and samples."""

    def __init__(self, state: State, feed: Feed, prompt: Sequence[int], device: torch.device) -> None:
        self._state, self._feed, self._prompt, self._device = state, feed, prompt, device
        recipe = state.status.recipe
        is_short = recipe.minutes and recipe.minutes < SHORT_RUN_MINUTES
        self.evaluations = SHORT_RUN_EVALUATION_COUNT if is_short else EVALUATION_COUNT
        least_cost = min(MIN_VALIDATION_TOKENS, feed.validation_tokens) + SAMPLE_COST_TOKENS
        self.min_trained_tokens = MIN_TRAINED_PER_VALIDATION_TOKEN * least_cost
        if recipe.steps and device.type == "cpu" and state.model.parameters >= LARGE_PARAMETERS:
            affordable = int(recipe.steps * recipe.batch * feed.sequence_tokens / self.min_trained_tokens)
            self.evaluations = max(1, min(self.evaluations, affordable))

    def sequences_for(self, trained_tokens: float = 0.0) -> int:
        """The held-out sequences for an evaluation that follows this much training."""
        tokens = max(MIN_VALIDATION_TOKENS, trained_tokens / TRAINED_PER_VALIDATION_TOKEN)
        return math.ceil(tokens / self._feed.sequence_tokens)

    def loss(self, sequences: int, trained: Weights | None = None) -> float:
        """The loss on a fixed part of the held-out data, of these weights or else the current ones."""
        with precision(self._state.status.recipe, self._device):
            total, count = total_loss(
                self._loss_of(trained), self._feed.validation(sequences)[0], self._device
            )
        return total / count

    def final_loss(self, stop: threading.Event) -> float | None:
        """The best weights' loss on all of the held-out data, or None once `stop` is set.

        It is in float32, except for an adapter, where that could take half as long as a short run did.
        """

        def until_stopped(batches: Iterable[Batch]) -> Iterable[Batch]:
            return takewhile(lambda _: not stop.is_set(), batches)

        state, status = self._state, self._state.status
        assert status.validation_windows and status.best_loss is not None
        tokens = self._feed.held_out_tokens
        if self._device.type == "cpu" and tokens * state.model.parameters > LONG_EVALUATION_WORK:
            log.info(
                "The model is saved. Its loss is now measured on all %s held-out tokens; Ctrl-C skips that.",
                f"{tokens:,}",
            )
        chosen, others = map(until_stopped, self._feed.validation(status.validation_windows))
        loss = self._loss_of(state.best)
        if status.recipe.bfloat16 and not state.adapter:
            total, count = total_loss(loss, chosen, self._device)
        else:  # The evaluation that chose these weights has measured this part already.
            count = sum(map(loss_count, chosen))
            total = status.best_loss * count
        with precision(status.recipe, self._device) if state.adapter else nullcontext():
            other_total, other_count = total_loss(loss, others, self._device)
        return None if stop.is_set() else (total + other_total) / (count + other_count)

    def adapter_beats_base(self) -> bool:
        """Whether the best adapter lowers the held-out loss. A glance settles it for most runs."""
        state = self._state
        assert state.status.validation_windows and state.status.best_loss is not None
        nothing = {name: torch.zeros_like(weight) for name, weight in state.best.items()}
        few = math.ceil(GLANCE_TOKENS / self._feed.sequence_tokens)
        if self.loss(few, state.best) < CLEAR_GAIN * self.loss(few, nothing):
            return True
        return state.status.best_loss < self.loss(state.status.validation_windows, nothing)

    def sample(self, trained_tokens: float, is_last: bool) -> str:
        """A sample whose length suits an evaluation that follows this much training."""
        state, brief = self._state, self._device.type == "cuda" and not is_last
        tokens = int(trained_tokens / (GPU_TRAINED_PER_SAMPLE_TOKEN if brief else TRAINED_PER_SAMPLE_TOKEN))
        length = min(max(tokens, MIN_SAMPLE_TOKENS), MAX_SAMPLE_TOKENS)
        with precision(state.status.recipe, self._device):
            is_chat = isinstance(self._feed, ConversationFeed)
            return sample_text(state.model, state.adapter, self._prompt, length, is_chat)

    def _loss_of(self, trained: Weights | None) -> Loss:
        model, adapter = self._state.model, self._state.adapter
        if trained:
            weights = {name: weight.to(self._device) for name, weight in trained.items()}
            if adapter:
                adapter = replace(adapter, weights=weights)
            else:
                model = replace(model, weights=weights)
        return Loss(model.graph, model.tensors(), adapter)
