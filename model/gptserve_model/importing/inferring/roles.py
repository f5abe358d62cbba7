"""Finds each tensor's role from its shape, its order and the words in its name."""

import re
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gptserve_model.errors import ModelError
from gptserve_model.importing.inferring.modules import Module

ATTENTION = (
    "attention",
    "attentions",
    "attn",
    "attns",
    "att",
    "atten",
    "sa",
    "mha",
    "msa",
    "heads",
    "selfattention",
)
MLP = ("mlp", "mlps", "ff", "ffs", "ffn", "ffns", "ffwd", "feed", "feedforward", "swiglu")
UP = ("up", "in", "gate", "expand", "intermediate")
DOWN = ("down", "out", "output", "proj", "contract")
POSITIONS = ("pos", "position", "positions", "positional", "wpe", "pe", "pemb", "posemb")
TOKENS = ("tok", "token", "tokens", "word", "wte", "emb", "embd", "embed", "embedding", "embeddings", "e")
HEAD = ("head", "lm", "out", "output", "unembed", "unembedding", "logits", "u")
LETTERS = re.compile(
    r"(?:to|fc|lin|linear|proj)?(qkv|kqv|kv|qk|q|k|v|query|queries|keys?|values?)(?:proj|linear)?"
)


@dataclass(frozen=True)
class Linear:
    """[outputs, inputs], unless it is `square`: then it is as it was stored, and may be either."""

    weight: Tensor
    bias: Tensor | None
    square: bool = False


@dataclass
class Layer:
    """The tensors of one transformer block."""

    qkv: list[Linear]  # one if fused, or one for each letter or head, to be joined by rows
    attention_out: Linear | None
    mlp_in: list[Linear]  # two if the gate is stored apart
    mlp_out: Linear
    norms: list[Linear]  # attention's and the MLP's, one for both, or none with weights
    head_norms: list[Linear]  # for queries and keys


@dataclass
class Roles:
    """A checkpoint's tensors, each in its place in a transformer."""

    width: int
    embedding: Tensor = field(init=False)
    layers: list[Layer] = field(default_factory=list)
    positions: Tensor | None = None
    final_norm: Linear | None = None
    head: Tensor | None = None  # None if it is the embedding
    head_bias: Tensor | None = None
    mask_size: int | None = None
    heads: int | None = None  # where shapes show it
    fused_by_head: bool = False  # each head has a QKV matrix of its own
    shown: set[str] = field(default_factory=set)  # the facts of `Architecture` that names settle
    used_as_x_at_w: bool = False  # whether the matrices that show their orientation are [inputs, outputs]
    scalars: dict[str, Tensor] = field(default_factory=dict)  # those with no place, which are left out


def find_roles(layers: list[list[Module]], outside: list[Module], width: int, mask_size: int | None) -> Roles:
    """Raises unless every module but the scalars has a place."""
    roles = Roles(width, mask_size=mask_size)
    _Finder(roles).find(layers, outside)
    return roles


def no_place(tensors: dict[str, Tensor]) -> str:
    names = [f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()]
    more = f", and {len(names) - 12} more" if len(names) > 12 else ""
    return f"these tensors have no place in a usual GPT or Llama: {', '.join(names[:12])}{more}"


class _Finder:
    def __init__(self, roles: Roles) -> None:
        self._roles, self._width = roles, roles.width
        self._unplaced: list[Module] = []

    def find(self, layers: list[list[Module]], outside: list[Module]) -> None:
        self._unplaced = [*outside, *(module for layer in layers for module in layer)]
        if not layers:  # one block, with no number
            inner = ATTENTION + MLP + ("block", "layer", "1", "2")
            layers = [[m for m in outside if m.says(*inner) or _letters(m)]]
            outside = [module for module in outside if module not in layers[0]]
        self._roles.layers = [self._layer(modules) for modules in layers]
        self._outside(outside)
        unplaced = {module.name: module.weight for module in self._unplaced}
        if any(tensor.numel() != 1 for tensor in unplaced.values()):
            raise ModelError(no_place(unplaced))
        self._roles.scalars = unplaced

    def _outside(self, modules: list[Module]) -> None:
        roles = self._roles
        tables = [
            m
            for m in modules
            if m.weight.ndim == 2 and self._width in m.weight.shape and m.weight.numel() > self._width
        ]
        positions = [module for module in tables if module.says(*POSITIONS)]
        rows = Counter(module.weight.numel() for module in tables)
        if not positions and len(rows) == 2 and len(tables) <= 3:  # the odd one out, or else the second
            positions = [min(tables[::-1], key=lambda module: rows[module.weight.numel()])]
        tables = [module for module in tables if module not in positions]
        if not tables:
            raise ModelError(f"no tensor looks like a token embedding of width {self._width}")

        def headness(module: Module) -> int:
            return 2 * (module.says(*HEAD) or module.bias is not None) - module.says(*TOKENS)

        embedding, head = min(tables, key=headness), max(tables[::-1], key=headness)
        roles.embedding = self._by_rows(embedding).weight
        if positions:
            roles.positions = self._by_rows(positions[0]).weight
        output = self._by_rows(head)
        if output.weight.shape != roles.embedding.shape:
            raise ModelError(f"the head {head.name} and the embedding {embedding.name} differ in size")
        roles.head = None if torch.equal(output.weight, roles.embedding) else output.weight
        roles.head_bias = output.bias
        for module in modules:  # the bias of a tied head, whose weight was saved only once
            if (
                module.says("bias")
                and module.weight.shape == roles.embedding.shape[:1]
                and output.bias is None
            ):
                roles.head_bias = self._take(module).weight
        if norms := [module for module in modules if self._is_norm(module)]:
            roles.final_norm = self._norm(norms[-1])

    def _layer(self, modules: list[Module]) -> Layer:
        matrices = [m for m in modules if m.weight.ndim in (2, 3) and self._width in m.weight.shape]
        others = [module for module in matrices if not module.says(*MLP)]
        qkv, used = self._qkv(others)
        rows = sum(len(part.weight) for part in qkv)
        fitting = [m for m in others if m not in used and m.weight.numel() // self._width < rows]
        named = [module for module in fitting if module.says(*ATTENTION)]
        out = next(iter(named or (fitting if len(matrices) - len(used) > 2 else [])), None)
        attention_out = self._by_columns(out) if out else None

        mlp = [
            m for m in matrices if m not in used and m is not out and (m.says(*MLP) or not m.says(*ATTENTION))
        ]
        if len(mlp) not in (2, 3):
            found = ", ".join(module.name for module in mlp) or f"none beside {used[0].name}"
            raise ModelError(f"an MLP has two or three matrices, and these were found: {found}")
        shapes = Counter(module.weight.shape for module in mlp)
        down = max(mlp[::-1], key=lambda m: (-shapes[m.weight.shape], m.says(*DOWN) - 2 * m.says(*UP)))
        ups = sorted(
            (module for module in mlp if module is not down), key=lambda module: not module.says("gate")
        )
        if len(ups) == 2 and ups[0].says("gate"):
            self._roles.shown.add("gate")
        self._roles.used_as_x_at_w |= ups[0].weight.shape[1] != self._width

        def lateness(module: Module) -> tuple[int, list[str]]:
            late = 2 * module.says(*MLP, "post") - module.says(*ATTENTION, "input", "pre")
            return late, [word for word in module.words if word.isdigit()]

        norms = sorted((m for m in modules if self._is_norm(m) and not _letters(m)), key=lateness)[:2]
        if len(norms) < 2 or lateness(norms[0]) != lateness(norms[1]):
            self._roles.shown.add("norm_order")
        by_letter = {
            _letters(m): m
            for m in modules
            if m.weight.ndim == 1 and len(m.weight) > 1 and m.bias is None and not m.says("bias")
        }
        head_norms = [by_letter[letter] for letter in "qk"] if by_letter.keys() >= {"q", "k"} else []
        return Layer(
            qkv,
            attention_out,
            [self._by_rows(module) for module in ups],
            self._by_columns(down),
            [self._norm(module) for module in norms],
            [self._take(module) for module in head_norms],
        )

    def _qkv(self, matrices: list[Module]) -> tuple[list[Linear], list[Module]]:
        """Queries, keys and values, in that order as far as the names tell."""
        used = sorted(
            (m for m in matrices if _letters(m)), key=lambda module: "qkv".index(_letters(module)[0])
        )
        letters = "".join(dict.fromkeys("".join(map(_letters, used))))
        if used and len(letters) < 3:
            raise ModelError(f"{used[0].name} has no companions: attention needs queries, keys and values")
        if not used:
            pool = [module for module in matrices if module.says(*ATTENTION)] or matrices
            tripled = [module for module in pool if module.weight.numel() == 3 * self._width**2]
            same = len(pool) >= 3 and len({module.weight.shape for module in pool[:3]}) == 1
            used = tripled[:1] or (pool[:3] if same else pool[:1])
        if not used:
            raise ModelError("no tensor looks like attention's queries, keys and values")

        first = used[0]
        if first.weight.ndim == 3:
            self._roles.heads = next(size for size in first.weight.shape if size != self._width)
        elif (namesakes := sum(_letters(module) == _letters(first) for module in used)) > 1 and letters:
            self._roles.heads, self._roles.fused_by_head = namesakes, len(_letters(first)) == 3
        if len(_letters(first)) == 1 or first.name.endswith("in_proj_weight"):  # nn.MultiheadAttention
            self._roles.shown |= {"qkv_order", "qkv_layout"}
        if all(module.name.endswith("weight") for module in used):
            self._roles.shown.add("transposed")  # modules, so they are stored as their neighbours are
        return [self._by_rows(module) for module in used], used

    def _by_rows(self, module: Module) -> Linear:
        """For a matrix that reads the residual stream."""
        weight = self._take(module).weight
        axis = max(axis for axis, size in enumerate(weight.shape) if size == self._width)
        square = weight.shape == (self._width, self._width)
        return Linear(weight.movedim(axis, -1).flatten(0, -2), module.bias, square)

    def _by_columns(self, module: Module) -> Linear:
        """For a matrix that writes to it."""
        linear = self._by_rows(module)
        return linear if linear.square else Linear(linear.weight.T, linear.bias)

    def _is_norm(self, module: Module) -> bool:
        shared = module.weight.shape == (1,) and module.says("norm", "ln", "layernorm")  # one gain for all
        return not module.says("bias") and (module.weight.shape == (self._width,) or shared)

    def _norm(self, module: Module) -> Linear:
        bias = None if module.bias is None else module.bias.expand(self._width)
        return Linear(self._take(module).weight.expand(self._width), bias)

    def _take(self, module: Module) -> Linear:
        self._unplaced = [other for other in self._unplaced if other is not module]
        return Linear(module.weight, module.bias)


def _letters(module: Module) -> str:
    """Which of q, k and v the name mentions."""
    found = [match[1] for word in module.words if (match := LETTERS.fullmatch(word))]
    return "".join(word if set(word) <= set("qkv") else word[0] for word in found)
