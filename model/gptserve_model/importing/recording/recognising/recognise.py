"""Runs the passes, in order."""

from gptserve_model.graph.graph import Graph
from gptserve_model.importing.recording.recognising.activations import FindActivations
from gptserve_model.importing.recording.recognising.experts import FindExperts
from gptserve_model.importing.recording.recognising.gains import AttachGains
from gptserve_model.importing.recording.recognising.heads import JoinHeads, TidyAttention
from gptserve_model.importing.recording.recognising.norms import FindNorms
from gptserve_model.importing.recording.recognising.rotary import FindRotary
from gptserve_model.importing.recording.recognising.simplifying import Simplify
from gptserve_model.importing.recording.recognising.sums import SplitSums
from gptserve_model.weights import Weights

# Scalings are merged, and sums are split, only once no formula needs them as they were written. Heads are
# joined before rotations are looked for, so that one `Rotary` serves them all.
PASSES = (
    Simplify,
    FindNorms,
    FindActivations,
    AttachGains,
    FindExperts,
    JoinHeads,
    FindRotary,
    TidyAttention,
    SplitSums,
    Simplify,
)


def recognise(graph: Graph, weights: Weights) -> tuple[Graph, Weights]:
    """An equal graph in which the operations that have fast kernels are single nodes, and its tensors."""
    for kind in PASSES:
        graph, weights = kind(graph, weights).run()
    return graph, weights
