"""Adapters that change much, without any training."""

import torch

from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.training.lora.adapter import new_adapter
from gptserve_model.training.lora.targets import targets_of
from gptserve_model.weights import Converted


def random_adapter(model, rank=2, alpha=3.0):
    adapter = new_adapter(targets_of(model.graph).adapted, rank, alpha, seed=0)
    randomise(adapter)
    return adapter


def randomise(adapter, size=0.1):
    """`up` starts at zero, which would hide mistakes."""
    generator = torch.Generator().manual_seed(1)
    for pair in adapter.pairs.values():
        adapter.weights[pair.up].data.normal_(0, size, generator=generator)


def streamed_logits(model, ids):
    return Interpreter(model.graph, Converted(model.readers(model.tensors()), torch.float32), ids).logits()
