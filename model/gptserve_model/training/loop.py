"""The training loop."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gptserve_model.checkpoint import save_checkpoint
from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.devices import choose_device, usable_cores
from gptserve_model.errors import GptserveError
from gptserve_model.model import Model
from gptserve_model.training.data import Corpus
from gptserve_model.training.evaluation import mean_loss, window_loss
from gptserve_model.training.optimizer import Optimizer
from gptserve_model.training.settings import TrainSettings
from gptserve_model.weights import Weights, weight_shapes

EVALUATIONS = 10
WARMUP_STEPS = 20


@dataclass(frozen=True)
class Report:
    step: int
    progress: float  # 0 to 1
    loss: float
    validation_loss: float | None  # only at an evaluation
    saved: bool


def train(sources: Sequence[Path], out: Path, settings: TrainSettings) -> Iterator[Report]:
    """Train, reporting each step. `out` holds the model with the best validation loss so far."""
    device = choose_device(settings.device)
    torch.set_num_threads(usable_cores(torch.get_num_threads()))
    torch.manual_seed(settings.seed)
    corpus = Corpus.read(sources, settings.context)
    config = settings.architecture(len(corpus.tokenizer.ids))
    defaults = GenerationDefaults(eos_ids=(corpus.eos_id,))
    weights = {name: tensor.to(device).requires_grad_() for name, tensor in initial_weights(config).items()}
    optimizer = Optimizer(weights)

    started, progress, evaluated, best = time.monotonic(), 0.0, 0, math.inf
    for step in itertools.count(1):
        windows = corpus.sample(settings.batch, config.context).to(device)
        loss = window_loss(config, weights, windows, settings.dropout)
        if not loss.isfinite():
            raise GptserveError(f"the loss became {loss.item()} at step {step}, so training stopped")
        loss.backward()
        optimizer.step(min(step / WARMUP_STEPS, 1 - progress))
        progress = min(1.0, settings.progress(step, time.monotonic() - started))

        validation_loss, saved = None, False
        if int(progress * EVALUATIONS) > evaluated:
            evaluated = int(progress * EVALUATIONS)
            validation_loss = mean_loss(config, weights, corpus.validation.to(device))
            if saved := validation_loss < best:
                best = validation_loss
                snapshot = {name: tensor.detach() for name, tensor in weights.items()}
                save_checkpoint(Model(out.stem, config, snapshot, corpus.tokenizer, defaults), out)
        yield Report(step, progress, loss.item(), validation_loss, saved)
        if progress == 1:
            return


def initial_weights(config: ModelConfig) -> Weights:
    """Every block starts as the identity, because its output projections are zero."""
    weights = {}
    for name, shape in weight_shapes(config).items():
        if name.endswith((".bias", "_out.weight")):
            weights[name] = torch.zeros(shape)
        elif name.endswith("norm.weight"):
            weights[name] = torch.ones(shape)
        else:
            weights[name] = torch.randn(shape) * (shape[1] ** -0.5 if name.startswith("layers.") else 0.02)
    return weights
