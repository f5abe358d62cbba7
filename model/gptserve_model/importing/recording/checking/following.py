"""The interpreter as the check runs it: in a given precision, and breaking near ties as the module did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gptserve_model.graph.attention import AttentionLayer
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import Route, View

# Scores this close, as a share of the largest, may change places by rounding alone.
NEAR_TIE = 1e-4
# Rounding decides a few choices in 10,000. A graph that chooses otherwise more often has another rule.
MAX_TIED_SHARE = 0.01


@dataclass
class FollowingInterpreter(Interpreter):
    """Where two experts tie to within rounding, either is right, but every later logit depends on which."""

    dtype: torch.dtype = torch.float32
    rankings: Sequence[Tensor] = ()  # These are the indices from every top-k of the module.
    module_shape: tuple[int, ...] = ()  # The module had [rows, tokens] ids, of which ours may be the start.
    biased_by_position: bool = False

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Most authors of ALiBi add slope * position. The softmax is the same, but it rounds far more."""
        bias = layer.distance_bias
        if self.biased_by_position and bias is not None and bias.shape[1] > 1 and layer.sinks is None:
            slopes = bias.diff().nan_to_num(0, 0, 0).median(-1, keepdim=True).values
            layer = replace(layer, distance_bias=bias + slopes * self.module_shape[1])
        return layer.attend(q, k, v)

    def _compute(self, index: int) -> Tensor:
        node, value = self.graph.nodes[index], super()._compute(index)
        if not isinstance(node, Route) or value.ndim <= self._tokens.ndim:
            return value
        scores = self._values[node.inputs[0]].unflatten(-1, (-1, node.size))
        ours = value.long().unflatten(-1, (-1, node.count))
        for ranking in self.rankings:
            theirs = self._as_choices(ranking, node, ours.shape[-2])
            if theirs is not None and (followed := _followed(scores, ours, theirs)) is not None:
                return followed.flatten(-2).to(value.dtype)
        return value

    def _as_choices(self, ranking: Tensor, node: Route, groups: int) -> Tensor | None:
        """[rows, tokens, groups, count], if the ranking has the size of this route's."""
        length, left_over = divmod(ranking.numel(), math.prod(self.module_shape) * groups)
        if left_over or length < node.count or ranking.max() >= node.size:
            return None
        return ranking.reshape(*self.module_shape, groups, length)[:, self._positions, :, : node.count]

    def _vector(self, view: View) -> Tensor:
        return super()._vector(view).to(self._tokens.device, self.dtype)

    def _matrix(self, view: View) -> Tensor:
        return super()._matrix(view).to(self._tokens.device, self.dtype)


def _followed(scores: Tensor, ours: Tensor, theirs: Tensor) -> Tensor | None:
    """Their choices, if by our own scores they are as good as ours."""
    their_set = theirs.sort().values
    differs = (ours.sort().values != their_set).any(-1, keepdim=True)
    # A ranking of something else may fit by its size, and may then name one expert twice.
    if (their_set.diff() == 0).any() or differs.sum() > 1 + MAX_TIED_SHARE * differs.numel():
        return None
    their_scores, order = scores.gather(-1, theirs).sort(descending=True, stable=True)
    margin = NEAR_TIE * scores.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    if (scores.gather(-1, ours) - their_scores > margin).any():
        return None
    return torch.where(differs, theirs.gather(-1, order), ours)
