"""The base model with its adapter added in, made one tensor at a time."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from gptserve_model.graph.operations import View
from gptserve_model.model import Model
from gptserve_model.training.lora.adapter import Adapter


def merged(base: Model, adapter: Adapter) -> Model:
    """A streamed model, as `Model` describes. Its changed tensors are computed whenever they are read.

    They are at least float32, because in 16 bits much of the change would round away.
    """
    views: dict[str, list[View]] = defaultdict(list)
    for view in adapter.pairs:
        views[view.name].append(view)
    outline = {
        name: torch.empty_like(base.weights[name], dtype=_widened(base.weights[name]), device="meta")
        for name in views
    }

    @torch.no_grad()
    def read_weight(name: str) -> Tensor:
        dtype = outline[name].dtype
        tensor = base.weights[name].to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        for view in views[name]:
            pair = adapter.pairs[view]
            up, down = (adapter.weights[factor].to("cpu", dtype) for factor in (pair.up, pair.down))
            matrix = tensor.as_strided(view.shape, view.strides, view.offset)
            matrix.add_((up @ down).view(view.shape), alpha=adapter.scale)
        return tensor

    return replace(base, weights=base.weights | outline, read_weight=read_weight)


def _widened(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
