"""The ways in which a checkpoint's tensors may be placed in a transformer, with the likeliest first."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from gptserve_model.errors import ModelError
from gptserve_model.formats.torch_files import words
from gptserve_model.importing.inferring.modules import (
    BIAS_WORDS,
    LAYER_PATTERNS,
    Module,
    join_sublayers,
    set_buffers_aside,
    split_layers,
)
from gptserve_model.importing.inferring.names import split_word
from gptserve_model.importing.inferring.roles import Roles, find_roles

Layers = list[list[Module]]
Labels = dict[int, tuple[str, ...]]  # the words that each matrix of a layer is given, by its index

MOST_MATRICES = 7  # in a layer: queries, keys, values, attention's output and three in the MLP
MOST_LABELLINGS = 120  # as many as there are for six matrices of one shape
QKV_LABELS = {1: ["qkv"], 2: ["q", "kv"], 3: ["q", "k", "v"]}


class Placements:
    """Names say where tensors go. Where they do not, shapes leave a few ways, and only logits can choose."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        learned, self._mask_size = set_buffers_aside(tensors)
        matrices = [t for n, t in learned.items() if t.ndim >= 2 and BIAS_WORDS.isdisjoint(words(n)[-2:])]
        sizes = Counter(size for matrix in matrices for size in set(matrix.shape))  # the width is in them all
        if not sizes:
            raise ModelError("it holds no matrices")
        self._width = max(sizes, key=lambda size: (sizes[size], size))
        self._splits = [split_layers(learned, pattern) for pattern in LAYER_PATTERNS]
        if joined := join_sublayers(learned):
            self._splits.append(split_layers(joined, LAYER_PATTERNS[0]))

    def by_names(self) -> list[Roles]:
        """With the words that names run together split, and then as they are written. Raises if neither."""
        as_split = [(list(map(_split_words, layers)), _split_words(rest)) for layers, rest in self._splits]
        found, failures = [], []
        for splits in (as_split, self._splits):
            for layers, outside in splits:
                try:
                    found.append(find_roles(layers, outside, self._width, self._mask_size))
                    break
                except ModelError as error:
                    failures.append(error)
        if not found:
            raise failures[0]
        return found

    def by_shapes(self) -> list[Roles]:
        """Every placement of the matrices that their shapes allow, whatever they are called."""
        for layers, outside in self._splits:
            found: list[Roles] = []
            for labels in itertools.islice(self._labellings(layers), MOST_LABELLINGS):
                labelled = [self._labelled(layer, labels) for layer in layers]
                with suppress(ModelError):
                    found.append(find_roles(labelled, _split_words(outside), self._width, self._mask_size))
                    found[-1].shown.clear()  # the labels are ours, and so are no evidence
            if found:
                return found + [swapped for roles in found if (swapped := _with_tables_swapped(roles))]
        return []

    def _matrices(self, layer: list[Module]) -> list[Module]:
        return [m for m in layer if m.weight.ndim == 2 and self._width in m.weight.shape]

    def _labelled(self, layer: list[Module], labels: Labels) -> list[Module]:
        matrices = self._matrices(layer)
        return [replace(m, words=labels[matrices.index(m)]) if m in matrices else m for m in layer]

    def _labellings(self, layers: Layers) -> Iterator[Labels]:
        """Layers are mostly written in the order in which they run, so that order is tried first."""
        shapes = {tuple(module.weight.shape for module in self._matrices(layer)) for layer in layers}
        if len(shapes) != 1:
            return
        sizes = [shape.numel() // self._width for shape in shapes.pop()]  # the side that is not the width
        if len(sizes) > MOST_MATRICES:
            return
        for mlp_count, has_out in itertools.product((2, 3), (True, False)):
            for mlp in itertools.combinations(reversed(range(len(sizes))), mlp_count):
                attention = [index for index in range(len(sizes)) if index not in mlp]
                yield from (
                    mlp_labels | attention_labels
                    for mlp_labels in _mlp_labellings(mlp, sizes)
                    for attention_labels in _attention_labellings(attention, sizes, has_out, self._width)
                )


def _mlp_labellings(indices: tuple[int, ...], sizes: list[int]) -> Iterator[Labels]:
    for down in indices:
        ups = [index for index in indices if index != down]
        plain_or_gated = [[sizes[down]], [2 * sizes[down]], [sizes[down]] * 2]
        if [sizes[index] for index in ups] in plain_or_gated:
            yield dict.fromkeys(ups, ("mlp", "up")) | {down: ("mlp", "down")}


def _attention_labellings(
    indices: list[int], sizes: list[int], has_out: bool, width: int
) -> Iterator[Labels]:
    for out in reversed(indices) if has_out else [None]:
        parts = [index for index in indices if index != out]
        queries = width if out is None else sizes[out]
        keys = (sum(sizes[index] for index in parts) - queries) // 2
        if len(parts) not in QKV_LABELS or keys <= 0 or queries % keys:
            continue
        wanted = {1: [queries + 2 * keys], 2: [queries, 2 * keys], 3: [queries, keys, keys]}[len(parts)]
        orders = [order for order in itertools.permutations(parts) if [sizes[i] for i in order] == wanted]
        for order in orders[:1] if keys == queries else orders:  # the search itself reorders equal parts
            labels: Labels = {
                i: ("attn", name) for i, name in zip(order, QKV_LABELS[len(parts)], strict=True)
            }
            yield labels if out is None else labels | {out: ("attn", "out")}


def _split_words(modules: list[Module]) -> list[Module]:
    return [replace(m, words=tuple(part for word in m.words for part in split_word(word))) for m in modules]


def _with_tables_swapped(roles: Roles) -> Roles | None:
    """An embedding and a head that has no bias have the same shape."""
    if roles.head is None or roles.head_bias is not None:
        return None
    swapped = replace(roles, head=roles.embedding)
    swapped.embedding = roles.head
    return swapped
