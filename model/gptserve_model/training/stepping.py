"""One step of training: forward and backward passes, shared among the group, and the update."""

import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gptserve_model.graph.operations import DropoutRates, ExpertLinear
from gptserve_model.model import Model
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.evaluation import window_loss
from gptserve_model.training.optimizer import Optimizer
from gptserve_model.training.parameters import parameters_of
from gptserve_model.training.process_group import ProcessGroup
from gptserve_model.training.saving.state import State


class LossModule(nn.Module):
    """The weights as a module, which is what DDP and torch.compile need."""

    def __init__(self, model: Model, trained: list[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(trained)
        self._graph, self._tensors = model.graph, model.tensors()
        _ = self._graph.readers  # torch.compile cannot follow the first use of a cached property.

    def forward(self, windows: Tensor, dropout: DropoutRates) -> Tensor:
        return window_loss(self._graph, self._tensors, windows, dropout)


class Stepper:
    """Takes a run's steps. It moves the state's tensors to the device, and then updates them in place."""

    def __init__(self, state: State, corpus: Corpus, group: ProcessGroup) -> None:
        self._recipe = state.status.recipe
        self._corpus = corpus
        self._group = group
        graph, weights = state.model.graph, state.model.weights
        self._authors_dropout = graph.dropout
        for name, weight in weights.items():
            weights[name] = weight.to(
                group.device, torch.float32, memory_format=torch.contiguous_format, copy=True
            )
        parameters = parameters_of(graph)
        weights.update({name: nn.Parameter(weights[name]) for name in parameters.names})
        state.moments.update({name: moment.to(group.device) for name, moment in state.moments.items()})
        # They are in the graph's order, whatever the file's, so that sums over them are the same.
        self._parameters = [weights[name] for name in parameters.names]
        self._optimizer = Optimizer(parameters, weights, self._recipe, state.moments)
        module = LossModule(state.model, self._parameters)
        if group.device.type == "cuda" and importlib.util.find_spec("triton"):
            module.compile()
        # An expert that no token chooses gets no gradient, and DDP must not wait for one.
        sparse = any(isinstance(node, ExpertLinear) for node in graph.nodes)
        self._ddp = DistributedDataParallel(module, find_unused_parameters=sparse) if group.size > 1 else None
        self._loss: Callable[[Tensor, DropoutRates], Tensor] = module if self._ddp is None else self._ddp

    def precision(self) -> AbstractContextManager[Any]:
        """Autocast to bfloat16, if the recipe asks for mixed precision."""
        return torch.autocast(self._group.device.type, torch.bfloat16, enabled=self._recipe.bfloat16)

    def step(self, step: int, progress: float) -> float:
        """Take one step and return this process's part of the loss.

        If the gradient is not finite, no weight changes and the result is NaN.
        """
        recipe, group = self._recipe, self._group
        torch.manual_seed(int(np.random.SeedSequence([recipe.seed, step, group.rank]).generate_state(1)[0]))
        epochs = step * recipe.batch * recipe.context / self._corpus.training_tokens
        dropout = recipe.dropout_after(epochs, self._authors_dropout)
        first, end = (recipe.batch * rank // group.size for rank in (group.rank, group.rank + 1))
        windows = self._corpus.windows(step * recipe.batch + first, end - first, recipe.context, recipe.seed)
        parts = windows.to(group.device).chunk(recipe.accumulate)
        total = torch.zeros((), device=group.device)
        for part in parts:
            with self._ddp.no_sync() if self._ddp and part is not parts[-1] else nullcontext():
                with self.precision():
                    loss = self._loss(part, dropout) * (len(part) / recipe.batch)
                (loss * group.size).backward()  # DDP takes the mean over the group.
            total += loss.detach()
        if not nn.utils.clip_grad_norm_(self._parameters, recipe.clip).isfinite():
            return float("nan")
        self._optimizer.step(step, recipe.rate_share(step, progress))
        return total.item()
