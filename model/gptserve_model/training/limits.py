"""Refuses sizes that cannot fit in memory, before any of it is taken, and explains running out later.

Each estimate is a lower bound, so that a run that could fit is never refused.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gptserve_model.errors import GptserveError
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import Attention, Elementwise, ExpertLinear, Linear, Norm
from gptserve_model.memory import memory_limit
from gptserve_model.model import Model
from gptserve_model.training.process_group import ProcessGroup
from gptserve_model.training.recipe import Recipe

BYTES_PER_PARAMETER = 12  # The weight, its gradient and at least one moment are each a float32.
MAX_STEP_TOKENS = 1 << 26  # The largest published runs take about 60M tokens in a step.
# A CPU's products reach their full rate at a few hundred rows, and more would only take memory.
PASS_BYTES, GPU_PASS_BYTES, MIN_PASS_TOKENS = 480 << 20, 8 << 30, 384
KEPT_SHARE = 0.4  # Set by hand, to leave the rest of the memory to the weights and to other programs.


def check_weights_fit(parameters: int, device: torch.device) -> None:
    """Refuse a model whose weights, gradients and moments alone would fill the device."""
    what = f"training {parameters / 1e6:,.0f}M parameters"
    _check(parameters * BYTES_PER_PARAMETER, device, what, "lower --layers, --width or --context")


def check_step_fits(
    model: Model, recipe: Recipe, is_frozen: bool, is_text: bool, group: ProcessGroup
) -> None:
    """Refuse a step that is absurdly large, or whose micro-batch would not fit even with recomputing."""
    batch, context, graph = recipe.batch, recipe.context, model.graph
    if is_text and batch * context > MAX_STEP_TOKENS:
        raise GptserveError(
            f"--batch {batch} with a context of {context} is {batch * context:,} tokens in each step, "
            f"and the most is {MAX_STEP_TOKENS:,}; lower --batch"
        )
    # Conversations are split into as many passes as they need, and the context is that of the longest.
    tokens = context * (math.ceil(batch // group.size / recipe.accumulate) if is_text else 1)
    # Each layer's input is kept, and all the values of one layer, in 2 bytes or more.
    layers = max(1, len(graph.layers))
    per_token = 2 * (layers * graph.widths[graph.hidden] + _kept_features(graph) // layers)
    stored = sum(weight.nbytes for weight in model.weights.values())
    needed = (stored if is_frozen else model.parameters * BYTES_PER_PARAMETER) + tokens * per_token
    advice = "lower --batch or --context, or raise --accumulate"
    _check(needed, group.device, f"training this model on {tokens:,} tokens at once", advice)


def pass_tokens(graph: Graph, device: torch.device, bfloat16: bool) -> int:
    """The tokens for one pass over conversations. It is the same on every machine, as results are."""
    budget = GPU_PASS_BYTES if device.type == "cuda" else PASS_BYTES
    is_narrow = bfloat16 and device.type == "cpu"
    return max(MIN_PASS_TOKENS, budget // (4 * _kept_features(graph))) * (3 if is_narrow else 2) // 2


def tokens_without_recomputing(graph: Graph, device: torch.device) -> float:
    """The largest pass whose values may all be kept for the backward pass."""
    return _memory(device) * KEPT_SHARE / (4 * _kept_features(graph))


def _kept_features(graph: Graph) -> int:
    """About how many of a token's features the backward pass reads: most of those that the layers compute."""
    computing = (Attention, Elementwise, ExpertLinear, Linear, Norm)
    layers = ancestors(graph.nodes, [graph.hidden])
    return 1 + sum(graph.widths[i] for i in layers if isinstance(graph.nodes[i], computing)) * 4 // 5


def is_out_of_memory(error: Exception) -> bool:
    """Whether a GPU is full. torch's allocator, the driver, cuBLAS and the compiler each raise their own."""
    words = str(error).lower()
    return "out of memory" in words or "alloc_failed" in words


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn a full GPU into a message that names the options."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise GptserveError(
            "the GPU ran out of memory. Raise --accumulate, which a run with --resume may do too, or stop "
            "other programs that use the GPU. If one sequence at a time does not fit, lower --context, "
            "--width or --layers"
        ) from None


def _check(needed: int, device: torch.device, what: str, advice: str) -> None:
    if needed > (memory := _memory(device)):
        raise GptserveError(
            f"{what} takes at least {needed / 2**30:,.1f} GiB, and the {device.type} device has "
            f"{memory / 2**30:,.1f}; {advice}"
        )


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    return memory_limit() or math.inf
