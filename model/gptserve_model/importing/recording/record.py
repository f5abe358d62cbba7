"""From a module to a graph that is known to compute the same: trace, recognise, check."""

import logging
from dataclasses import dataclass, replace

from torch import Tensor

from gptserve_model.errors import RecordingError
from gptserve_model.graph.graph import Graph
from gptserve_model.importing.recording.checking.check import Mismatch, check
from gptserve_model.importing.recording.checking.locating import first_difference
from gptserve_model.importing.recording.recognising.recognise import recognise
from gptserve_model.importing.recording.tracing.tracer import trace
from gptserve_model.language_module import LanguageModule
from gptserve_model.weights import Weights

log = logging.getLogger(__name__)

SHORTEST_TRACE = 7  # With fewer tokens, their axis is hard to tell from that of a pair.


@dataclass(frozen=True)
class Recording:
    """A graph that has passed its check, with the tensors that it reads."""

    graph: Graph
    weights: Weights
    tokens_compared: int  # This is the length of the longest sequence that was compared.
    error: float  # This is the largest difference in any log-probability.


def record(lm: LanguageModule) -> Recording:
    """Raises RecordingError if no graph stands for the module."""
    return checked(lm, *trace(lm))


def checked(lm: LanguageModule, raw: Graph, raw_weights: Weights) -> Recording:
    """The recognised form of a raw graph if that passes the check, and otherwise the raw one if that does."""
    try:
        graph, weights = recognise(raw, raw_weights)
        return Recording(graph, weights, *check(lm, graph, weights))
    except Exception as error:  # Recognition only adds speed, so no fault in it may cost a model its graph.
        problem = str(error)
    try:
        recording = Recording(raw, raw_weights, *check(lm, raw, raw_weights))
    except Mismatch as mismatch:
        length = max(mismatch.tokens.shape[1], SHORTEST_TRACE)
        if _has_a_graph_at(lm, length, mismatch.tokens):
            raise RecordingError(
                f"the module's answer for a prefix depends on the total length: it computes {length:,} "
                f"tokens in another way than the first of {lm.context:,}, as dynamic rotary scaling does"
            ) from None
        place = first_difference(lm, raw, raw_weights, mismatch.tokens, mismatch.row, mismatch.position)
        raise RecordingError(
            f"{mismatch}. The difference begins in {place}" if place else str(mismatch)
        ) from None
    log.warning("Using the graph as it was traced, which is slower. This is a bug in gptserve: %s", problem)
    return recording


def _has_a_graph_at(lm: LanguageModule, length: int, tokens: Tensor) -> bool:
    """Whether the module would be recorded, rightly for these tokens, if its context were this short."""
    if length >= lm.context:
        return False
    shorter = replace(lm, context=length)
    try:
        check(shorter, *trace(shorter), tokens)
    except RecordingError:
        return False
    return True
