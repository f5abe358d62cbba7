"""Weights moved to the device, in the order and precision that the kernels read."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gptserve_model.model import Model
from gptserve_model.weights import Readable, Weights


def pack(model: Model, device: torch.device, precision: torch.dtype) -> tuple[Weights, Readable]:
    """Matrices take `precision`, and the small tensors stay float32.

    Every linear layer gets a bias, and a norm becomes one tensor of its weights and then its biases.
    Also returns a way to read the weights back as they were given.
    """
    config, weights = model.config, model.serving_weights()

    def move(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)

    def paired(rows: int, size: int) -> Tensor:
        """An order in which, within each `size` rows, row i is followed by row i + size / 2."""
        return torch.arange(rows).view(-1, 2, size // 2).transpose(1, 2).flatten()

    qk_rows = (config.heads + config.kv_heads) * config.head_size
    qkv_order = torch.arange(qk_rows + config.kv_heads * config.head_size)
    if config.positions == "rotary":
        qkv_order[:qk_rows] = paired(qk_rows, config.head_size)
    orders = {"qkv": qkv_order}
    if config.gated:
        orders["mlp_in"] = paired(2 * config.mlp_width, 2 * config.mlp_width)

    packed = {"embedding": move(weights["embedding.weight"], precision)}
    packed |= {name: move(weights[name]) for name in ("positions.weight", "rotary") if name in weights}
    read_back: dict[str, Tensor | Callable[[], Tensor]] = {
        n: t.clone() for n, t in weights.items() if t.ndim == 1
    }
    read_back |= packed | {"embedding.weight": packed["embedding"]}
    for module in (name.removesuffix(".weight") for name in weights if name.endswith(".weight")):
        layer, _, role = module.rpartition(".")
        weight = weights[f"{module}.weight"]
        bias = weights.get(f"{module}.bias", torch.zeros(len(weight)))
        if role == "query_norm":
            gain = torch.cat(
                [weight.repeat(config.heads), weights[f"{layer}.key_norm.weight"].repeat(config.kv_heads)]
            )
            packed[f"{layer}.head_gain"] = move(gain[qkv_order[:qk_rows]])
        elif role in ("attention_norm", "mlp_norm", "final_norm"):
            packed[module] = move(torch.cat([weight, bias]))
        elif role not in ("embedding", "positions", "key_norm"):
            order = orders.get(role, slice(None))
            tied = role == "head" and config.tied
            packed[f"{module}.weight"] = packed["embedding"] if tied else move(weight[order], precision)
            packed[f"{module}.bias"] = move(bias[order])
            read_back[f"{module}.weight"] = partial(_unordered, packed[f"{module}.weight"], orders.get(role))
    return packed, read_back


def _unordered(matrix: Tensor, order: Tensor | None) -> Tensor:
    return matrix if order is None else matrix.cpu()[order.argsort()]
