"""One step of training: forward and backward passes, shared among the group, and the update."""

import logging
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gptserve_model.graph.interpreter import AnyDropout
from gptserve_model.graph.operations import DropoutRates
from gptserve_model.training import compiling
from gptserve_model.training.feeds import Feed, TextFeed
from gptserve_model.training.limits import is_out_of_memory, tokens_without_recomputing
from gptserve_model.training.optimizer import Optimizer
from gptserve_model.training.parameters import parameters_of, parameters_of_adapter
from gptserve_model.training.passes.loss import Batch, Loss, token_count
from gptserve_model.training.process_group import ProcessGroup
from gptserve_model.training.recipe import Recipe
from gptserve_model.training.saving.state import State
from gptserve_model.training.transfers import read_later, send

log = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")


def precision(recipe: Recipe, device: torch.device) -> AbstractContextManager[Any]:
    """Autocast to bfloat16, if the recipe asks for mixed precision."""
    return torch.autocast(device.type, torch.bfloat16, enabled=recipe.bfloat16)


class LossModule(nn.Module):
    """The weights as a module, which is what DDP needs."""

    def __init__(self, loss: Loss, trained: list[Tensor], backend: str | None = None) -> None:
        """With a `backend`, the loss goes through torch.compile until `compiled` is set to None."""
        super().__init__()
        self.trained = nn.ParameterList(trained)
        self._loss = loss
        self.compiled = torch.compile(loss.__call__, backend=backend, dynamic=False) if backend else None

    def forward(self, batch: Batch, dropout: AnyDropout, recompute: bool = False) -> Tensor:
        # A pass that is recomputed calls the interpreter again from the backward pass, so it is not compiled.
        return (
            self._loss(batch, dropout, True) if recompute else (self.compiled or self._loss)(batch, dropout)
        )


class Stepper:
    """Takes a run's steps. It moves the state's tensors to the device, and then updates them in place."""

    def __init__(self, state: State, feed: Feed, group: ProcessGroup, clock: Callable[[], float]) -> None:
        self._status = state.status
        self._feed = feed
        self._group = group
        self._clock = clock
        self.compile_seconds = 0.0  # A run's budget does not pay for these.
        model, graph, weights = state.model, state.model.graph, state.trained
        self._authors_dropout = graph.dropout
        self._recomputed_from = tokens_without_recomputing(graph, group.device)
        if state.adapter:  # The base keeps the dtype that it is stored in, and on a CPU its very memory.
            model.weights.update({name: weight.to(group.device) for name, weight in model.weights.items()})
        for name, weight in weights.items():
            weights[name] = weight.detach().to(
                group.device, torch.float32, memory_format=torch.contiguous_format, copy=True
            )
        parameters = parameters_of_adapter(state.adapter) if state.adapter else parameters_of(graph)
        weights.update({name: nn.Parameter(weights[name]) for name in parameters.names})
        state.moments.update({name: moment.to(group.device) for name, moment in state.moments.items()})
        # They are in the graph's order, whatever the file's, so that sums over them are the same.
        self._parameters = [weights[name] for name in parameters.names]
        self._optimizer = Optimizer(parameters, weights, state.status.recipe, state.moments)
        # Experts and conversations would be compiled again for each new count of tokens. An expert that no
        # token chooses gets no gradient, and DDP must not wait for one.
        sparse = compiling.has_experts(graph)
        backend = (
            compiling.compile_backend(group.device) if isinstance(feed, TextFeed) and not sparse else None
        )
        self._module = module = LossModule(
            Loss(graph, model.tensors(), state.adapter), self._parameters, backend
        )
        self._ddp = DistributedDataParallel(module, find_unused_parameters=sparse) if group.size > 1 else None
        self._compiled_accumulate = 0  # The compiled code is for the micro-batches that this gives.

    def warm_up(self) -> None:
        """Compile all that the rest of the run needs. No weight changes."""
        self._within_memory(self._compile)

    def step(self, step: int, progress: float) -> float:
        """Take one step and return this process's part of the loss.

        If the gradient is not finite, the result is NaN, and the state is spoilt and must not be saved.
        """
        recipe = self._status.recipe
        # One process cannot start its passes again while the others wait for its gradients.
        loss = self._backward(step) if self._ddp else self._within_memory(lambda: self._backward(step))
        norm = nn.utils.clip_grad_norm_(self._parameters, recipe.clip)
        # The update is queued before the step's one wait, so a GPU has work while the next step is prepared.
        read_loss = read_later(torch.where(norm.isfinite(), loss, math.nan))
        self._optimizer.step(step, recipe.rate_share(step, progress))
        return read_loss()

    def _backward(self, step: int) -> Tensor:
        """Leave the step's gradients on the parameters, and return its loss."""
        recipe, group = self._status.recipe, self._group
        self._compile()
        _seed(group.device, int(np.random.SeedSequence([recipe.seed, step, group.rank]).generate_state(1)[0]))
        dropout, parts = self._dropout(step), self._micro_batches(step)
        count = self._feed.losses_in(range(step * recipe.batch, (step + 1) * recipe.batch))
        total = torch.zeros((), device=group.device)
        for part in parts:
            with self._ddp.no_sync() if self._ddp and part is not parts[-1] else nullcontext():
                loss = self._loss(part, dropout) / count
                (loss * group.size).backward()  # DDP takes the mean over the group.
            total += loss.detach()
        return total

    def _loss(self, part: Batch, dropout: AnyDropout) -> Tensor:
        module = self._module if self._ddp is None else self._ddp
        with precision(self._status.recipe, self._group.device):
            loss: Tensor = module(part, dropout, token_count(part) > self._recomputed_from)
        return loss

    def _micro_batches(self, step: int) -> list[Batch]:
        recipe, share = self._status.recipe, self._share
        first = step * recipe.batch
        parts = self._feed.passes(range(first + share.start, first + share.stop), recipe.accumulate)
        # Each is a tensor of its own, since compiled code counts on the alignment that it first saw.
        return [send(part, self._group.device) for part in parts]

    @property
    def _share(self) -> range:
        """The sequences of a batch that this process takes."""
        batch, group = self._status.recipe.batch, self._group
        return range(batch * group.rank // group.size, batch * (group.rank + 1) // group.size)

    @property
    def _last_step(self) -> int:
        return (self._status.recipe.steps or sys.maxsize) - 1

    def _rates(self, step: int) -> DropoutRates:
        recipe = self._status.recipe
        epochs = step * recipe.batch * self._feed.sequence_tokens / self._feed.epoch_tokens
        return recipe.dropout_after(epochs, self._authors_dropout)

    def _dropout(self, step: int) -> AnyDropout:
        if self._module.compiled is None:
            return self._rates(step)
        rates, first, last = map(self._rates, (step, 0, self._last_step))
        return compiling.compiled_dropout(rates, first, last, self._group.device)

    def _compile(self) -> None:
        """Make a pass with each size of micro-batch and each rate of attention dropout that is to come."""
        step, accumulate = self._status.step, self._status.recipe.accumulate
        if self._module.compiled is None or self._compiled_accumulate == accumulate:
            return
        log.info("Compiling the model, which may take a minute. The budget does not count this time.")
        started = self._clock()
        dropouts = {rates.attention: rates for rates in map(self._dropout, (step, self._last_step))}
        try:
            for part in {token_count(part): part for part in self._micro_batches(step)}.values():
                for dropout in dropouts.values():
                    self._rehearse(part, dropout)
            self._compiled_accumulate = accumulate
        except Exception as error:  # A fault that is not the compiler's comes up again without it.
            if is_out_of_memory(error):
                raise
            compiling.log_failure(error)
            self._module.compiled = None
        finally:
            self.compile_seconds += self._clock() - started

    def _rehearse(self, part: Batch, dropout: AnyDropout) -> None:
        """A forward and a backward pass that leave no gradient. The second compiles only when it is run."""
        with self._ddp.no_sync() if self._ddp else nullcontext():
            torch.autograd.grad(self._loss(part, dropout), self._parameters, allow_unused=True)

    def _within_memory(self, passes: Callable[[], Outcome]) -> Outcome:
        """Halve the micro-batch until `passes` fits in the GPU, unless the user chose its size."""
        status = self._status
        while True:
            try:
                return passes()
            except RuntimeError as error:
                size = math.ceil(len(self._share) / status.recipe.accumulate)
                if not is_out_of_memory(error) or status.settings.accumulate or size == 1:
                    raise
            self._module.zero_grad()
            accumulate = math.ceil(len(self._share) / (size // 2))
            status.recipe = status.recipe.model_copy(update={"accumulate": accumulate})
            log.warning("The GPU ran out of memory, so the run goes on with --accumulate %d.", accumulate)


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would seed every kind of device, and take a stack trace for each unused kind."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)
