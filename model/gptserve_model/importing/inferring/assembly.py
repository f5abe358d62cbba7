"""The questions that a checkpoint's tensors leave open, and the model that each set of answers gives."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from gptserve_model.config import Activation, ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.from_config import graph_of
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.inferring.roles import Layer, Linear, Roles
from gptserve_model.importing.settings import QkvOrder, flag
from gptserve_model.weights import Converted, Weights, with_derived

Answers = dict[str, Any]  # by the names of `Architecture`'s fields
Questions = dict[str, list[Any]]  # the candidates for each answer
ROTARY_BASES = [1e4, 1e5, 1e6, 5e5, 5e4, 1e3, 1e2]
EPSILONS = [1e-5, 1e-6, 1e-8, 1e-12, 1e-7, torch.finfo(torch.float32).eps, 1e-9, 1e-4, 1e-3]


def attention_sizes(roles: Roles) -> tuple[int, int]:
    """The width of all query heads, and of all key heads."""
    layer = roles.layers[0]
    inner = roles.width if layer.attention_out is None else layer.attention_out.weight.shape[1]
    return inner, (sum(len(part.weight) for part in layer.qkv) - inner) // 2


def head_counts(roles: Roles) -> list[int]:
    """Those that the shapes allow, with the likeliest first."""
    inner, kv_width = attention_sizes(roles)
    norms = roles.layers[0].head_norms
    shown = roles.heads or (inner // len(norms[0].weight) if norms else None)
    counts = [
        heads
        for heads in ([shown] if shown else range(1, inner // 2 + 1))
        if kv_width > 0 and inner % heads == 0 and inner % kv_width == 0 and kv_width % (inner // heads) == 0
    ]
    if not counts:
        raise ModelError(f"queries of width {inner} and keys of width {kv_width} cannot be split into heads")
    return sorted(counts, key=lambda heads: abs(math.log(heads / max(4, inner / 64))))


def questions(roles: Roles) -> Questions:
    """The candidate answers to each question, with the usual one first."""
    layer, (inner, kv_width) = roles.layers[0], attention_sizes(roles)
    gated = _is_gated(layer)
    biased = any(norm.bias is not None for norm in layer.norms)
    groups: dict[str, Sequence[Linear | None]] = {
        "qkv": layer.qkv,
        "out": [layer.attention_out],
        "mlp": [*layer.mlp_in, layer.mlp_out],
    }
    square = [name for name, parts in groups.items() if any(part and part.square for part in parts)]
    subsets = [
        ",".join(names) for size in range(len(square) + 1) for names in itertools.combinations(square, size)
    ]
    found: Questions = {
        "heads": head_counts(roles),
        "activation": sorted(get_args(Activation), key=lambda name: name != ("silu" if gated else "gelu")),
        "attention_scale": ["head", "width", 1.0],
        "norm": sorted(
            ["layernorm", "rmsnorm", "layernorm-unbiased"], key=lambda n: gated > biased and n[0] != "r"
        ),
        "norm_placement": ["pre", "post"],
        "norm_eps": EPSILONS,
        "embedding_scale": [1.0, "width"],
        "transposed": [subset or "none" for subset in (subsets[::-1] if roles.used_as_x_at_w else subsets)],
    }
    if "qkv_order" not in roles.shown:
        found["qkv_order"] = list(get_args(QkvOrder)) if inner == kv_width else ["qkv"]
    if roles.fused_by_head:
        found["qkv_layout"] = ["interleaved"]
    elif "qkv_layout" not in roles.shown and len(layer.qkv) == 1:
        found["qkv_layout"] = ["stacked", "interleaved"]
    if gated:
        found["gate"] = ["first", "second"]
    if len(layer.norms) == 2:
        found["norm_order"] = ["usual", "swapped"]
    if roles.final_norm is None:
        found["final_norm"] = ["no", "yes"] if layer.norms else ["yes", "no"]
    if roles.positions is None:
        found["positions"] = ["rotary", "rotary-interleaved", "sinusoidal", "none"]
        found["rotary_base"] = ROTARY_BASES
    return {name: list(candidates) for name, candidates in found.items()}


def relevant(answers: Answers) -> Answers:
    """Without the answers that others make idle."""
    rotary = answers.get("positions", "").startswith("rotary")
    return {name: value for name, value in answers.items() if rotary or name != "rotary_base"}


def as_flags(answers: Answers) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in answers.items())


def predictor(
    roles: Roles, answers: Answers, context: int, interpreter: type[Interpreter] = Interpreter
) -> Callable[[Tensor], Tensor]:
    """The function from [rows, tokens] ids to float32 logits that the answers give. Raises ValueError."""
    config, stored = assemble(roles, answers, context)
    graph, weights = graph_of(config), Converted(with_derived(config, stored), torch.float32)

    @torch.inference_mode()
    def predict(ids: Tensor) -> Tensor:
        return interpreter(graph, weights, ids).logits()

    return predict


def assemble(roles: Roles, answers: Answers, context: int) -> tuple[ModelConfig, Weights]:
    """Layouts, pairings and the unbiased variance are folded into the weights. Raises ValueError."""
    width, (inner, kv_width), dtype = roles.width, attention_sizes(roles), roles.embedding.dtype
    head_size, positions = inner // answers["heads"], answers.get("positions", "learned")
    # x / sqrt(variance * n / (n - 1) + eps) is a plain LayerNorm with a smaller gain and epsilon.
    bessel = (width - 1) / width if answers["norm"] == "layernorm-unbiased" else 1.0
    plain_norm = Linear(torch.ones(width, dtype=dtype), None)
    qkv_rows = _qkv_rows(answers, head_size, inner, kv_width)

    def oriented(linear: Linear, group: str) -> Linear:
        flip = linear.square and group in answers["transposed"].split(",")
        return Linear(linear.weight.T, linear.bias) if flip else linear

    def norm(linear: Linear) -> Linear:
        return linear if bessel == 1 else Linear(linear.weight.float() * bessel**0.5, linear.bias)

    modules = {"embedding": Linear(roles.embedding, None)}
    if roles.positions is not None:
        modules["positions"] = Linear(roles.positions[:context], None)
    for index, layer in enumerate(roles.layers):
        at, norms = f"layers.{index}", (layer.norms or [plain_norm]) * 2
        swapped = answers.get("norm_order") == "swapped"
        modules[f"{at}.attention_norm"], modules[f"{at}.mlp_norm"] = (
            norm(norms[swapped]),
            norm(norms[not swapped]),
        )
        modules[f"{at}.qkv"] = _join([oriented(part, "qkv") for part in layer.qkv], qkv_rows)
        for name, gain in zip(("query_norm", "key_norm"), layer.head_norms, strict=False):
            modules[f"{at}.{name}"] = _join([gain], _pairing(answers, head_size))
        out = layer.attention_out or Linear(torch.eye(width, dtype=dtype), None)
        modules[f"{at}.attention_out"] = oriented(out, "out")
        rows = torch.arange(sum(len(part.weight) for part in layer.mlp_in))
        gate_first = rows.roll(len(rows) // 2) if answers.get("gate") == "second" else rows
        modules[f"{at}.mlp_in"] = _join([oriented(part, "mlp") for part in layer.mlp_in], gate_first)
        modules[f"{at}.mlp_out"] = oriented(layer.mlp_out, "mlp")
    if roles.final_norm or answers.get("final_norm") == "yes":
        modules["final_norm"] = norm(roles.final_norm or plain_norm)
    modules["head"] = Linear(roles.embedding if roles.head is None else roles.head, roles.head_bias)

    weights = {f"{name}.weight": module.weight for name, module in modules.items()}
    if roles.head is None:
        del weights["head.weight"]
    biases = {}
    for switch, endings in BIAS_SWITCHES.items():  # if one of a kind has a bias, the others get zeros
        kind = {name: module for name, module in modules.items() if name.endswith(endings)}
        biases[switch] = any(module.bias is not None for module in kind.values())
        weights |= {f"{name}.bias": _bias(module) for name, module in kind.items() if biases[switch]}

    scale, gain = answers["attention_scale"], answers["embedding_scale"]
    config = ModelConfig(
        vocab_size=len(roles.embedding),
        context=context,
        width=width,
        layers=len(roles.layers),
        heads=answers["heads"],
        kv_heads=kv_width // head_size,
        head_size=head_size,
        mlp_width=modules["layers.0.mlp_out"].weight.shape[1],
        norm=answers["norm"].removesuffix("-unbiased"),
        norm_placement=answers["norm_placement"],
        norm_eps=answers["norm_eps"] * bessel,
        final_norm="final_norm" in modules,
        qk_norm=bool(roles.layers[0].head_norms),
        positions=positions.removesuffix("-interleaved"),
        rotary_base=answers.get("rotary_base", 10_000.0),
        activation=answers["activation"],
        gated=_is_gated(roles.layers[0]),
        tied=roles.head is None,
        attention_scale={"head": None, "width": width**-0.5}.get(scale, scale),
        embedding_scale=width**0.5 if gain == "width" else gain,
        **biases,
    )
    return config, weights


BIAS_SWITCHES = {
    "qkv_bias": ("qkv",),
    "attention_out_bias": ("attention_out",),
    "mlp_bias": ("mlp_in", "mlp_out"),
    "norm_bias": ("attention_norm", "mlp_norm", "final_norm"),
    "head_bias": ("head",),
}


def _is_gated(layer: Layer) -> bool:
    return sum(len(part.weight) for part in layer.mlp_in) == 2 * layer.mlp_out.weight.shape[1]


def _pairing(answers: Answers, head_size: int) -> Tensor:
    """The order that turns a head's rotary pairs from neighbours into halves."""
    order = torch.arange(head_size)
    return torch.cat([order[::2], order[1::2]]) if answers.get("positions") == "rotary-interleaved" else order


def _qkv_rows(answers: Answers, head_size: int, inner: int, kv_width: int) -> Tensor:
    """For each of our rows, the stored row that it comes from."""
    order, rows = answers.get("qkv_order", "qkv"), torch.arange(inner + 2 * kv_width)
    sets = kv_width // head_size if answers.get("qkv_layout") == "interleaved" else 1
    sizes = [(inner if letter == "q" else kv_width) // sets for letter in order]
    parts = dict(zip(order, rows.view(sets, -1).split(sizes, dim=1), strict=True))
    q, k = (parts[letter].reshape(-1, head_size)[:, _pairing(answers, head_size)] for letter in "qk")
    return torch.cat([q.flatten(), k.flatten(), parts["v"].flatten()])


def _join(parts: list[Linear], rows: Tensor) -> Linear:
    """Stack the parts and reorder their rows, copying nothing if there is nothing to do."""
    if len(parts) == 1 and torch.equal(rows, torch.arange(len(rows))):
        return parts[0]
    biased = any(part.bias is not None for part in parts)
    weight = torch.cat([part.weight for part in parts])[rows]
    return Linear(weight, torch.cat([_bias(part) for part in parts])[rows] if biased else None)


def _bias(linear: Linear) -> Tensor:
    return linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
