"""A whole model's graph. It is checked as it is made, so any `Graph` is safe to run."""

from collections.abc import Collection, Container, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import chain, count

from gptserve_model.graph.budget import check_budget
from gptserve_model.graph.check import EXACT_INTEGERS, MAX_AXES, GraphError, checked_width, require
from gptserve_model.graph.operations import Attention, Data, DropoutRates, Node, TensorSpec

MAX_NODES = 2**18  # A layer takes a few dozen, and one with a node for each expert a few thousand.
MAX_AXIS_SIZE = 2**40  # No file holds so much.


@dataclass(frozen=True)
class Graph(Data):
    """The nodes from token ids to logits, each after its inputs."""

    vocab_size: int
    context: int
    tensors: dict[str, TensorSpec]
    nodes: tuple[Node, ...]
    logits: int
    hidden: int  # This is the final hidden state, which the head reads.
    dropout: DropoutRates = field(default_factory=DropoutRates)  # These are the rates that its author used.

    def __post_init__(self) -> None:
        require(0 < self.context <= EXACT_INTEGERS, f"the graph has a context of {self.context:,}")
        require(len(self.nodes) <= MAX_NODES, f"the graph has {len(self.nodes):,} nodes")
        for name, spec in self.tensors.items():
            sound = len(spec.shape) <= MAX_AXES and all(0 < size <= MAX_AXIS_SIZE for size in spec.shape)
            require(sound, f"the graph gives the tensor {name!r} an impossible shape")
        require(all(0 <= rate < 1 for rate in astuple(self.dropout)), "a rate of dropout is not in [0, 1)")
        nodes = range(len(self.widths))
        require(self.logits in nodes and self.hidden in nodes, "the graph's output is not a node")
        given = self.widths[self.logits]
        require(given == self.vocab_size, f"the graph gives {given:,} logits for {self.vocab_size:,} tokens")
        check_budget(self.nodes, self.widths, self.tensors)

    @cached_property
    def widths(self) -> list[int]:
        """The number of features of each node."""
        widths: list[int] = []
        for index, node in enumerate(self.nodes):
            try:
                widths.append(checked_width(node, widths, self.tensors, self.context))
            except GraphError as error:
                raise GraphError(f"node {index} of the graph ({node.op}) is not valid: {error}") from None
        return widths

    @cached_property
    def layers(self) -> dict[int, Attention]:
        """The attention nodes, in order and by index."""
        return {index: node for index, node in enumerate(self.nodes) if isinstance(node, Attention)}

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each node, the nodes that read it, in order."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in dict.fromkeys(node.inputs):
                readers[source].append(index)
        return readers


def ancestors(nodes: Sequence[Node], outputs: Collection[int]) -> list[int]:
    """The outputs and every node that they depend on, in order."""
    needed = set(outputs)
    for index in reversed(range(max(outputs, default=-1) + 1)):
        if index in needed:
            needed.update(nodes[index].inputs)
    return sorted(needed)


def unused_name(stem: str, taken: Container[str]) -> str:
    """A name for a new tensor. An author may have used any name for theirs."""
    names = chain([stem], (f"{stem} {number}" for number in count(2)))
    return next(name for name in names if name not in taken)
