"""Ways to send tokens to experts."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.modules.stack import HIDDEN, WIDTH, Mlp

EXPERTS, CHOSEN = 5, 2


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    """A subclass gives `mix`, which takes [rows, width], and [rows, chosen] weights and choices."""

    def __init__(self, count=EXPERTS):
        super().__init__()
        self.router = nn.Linear(WIDTH, count, bias=False)
        self.experts = nn.ModuleList(Gated() for _ in range(count))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(CHOSEN)
        return self.mix(rows, weights / weights.sum(-1, keepdim=True), chosen).view(x.shape)


class WhereLoop(Mixture):
    def mix(self, x, weights, chosen):
        y = torch.zeros_like(x)
        for expert, mask in zip(
            self.experts, F.one_hot(chosen, len(self.experts)).permute(2, 1, 0), strict=True
        ):
            slots, rows = torch.where(mask)
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return y


class MaskLoop(Mixture):
    def mix(self, x, weights, chosen):
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            hits = chosen == number
            if hits.any():
                rows = hits.any(-1)
                y[rows] += weights[hits][:, None] * expert(x[rows])
        return y


class SlotLoop(Mixture):
    def mix(self, x, weights, chosen):
        y = torch.zeros_like(x)
        for slot in range(CHOSEN):
            for number, expert in enumerate(self.experts):
                rows = chosen[:, slot] == number
                y[rows] = y[rows] + expert(x[rows]) * weights[rows, slot : slot + 1]
        return y


class UniqueLoop(Mixture):
    def mix(self, x, weights, chosen):
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            hits = chosen == number
            rows = hits.any(-1).nonzero().squeeze(-1)
            slots = hits[rows].int().argmax(-1, keepdim=True)
            y.index_add_(
                0, rows, self.experts[number](x.index_select(0, rows)) * weights[rows].gather(-1, slots)
            )
        return y


class RepeatedRows(Mixture):
    def mix(self, x, weights, chosen):
        x = x.repeat_interleave(CHOSEN, 0)
        y = torch.empty_like(x)
        for number, expert in enumerate(self.experts):
            y[chosen.view(-1) == number] = expert(x[chosen.view(-1) == number])
        return (y.view(*weights.shape, -1) * weights[..., None]).sum(1)


class SortAndSplit(Mixture):
    def mix(self, x, weights, chosen):
        order = chosen.flatten().argsort()
        ends = chosen.flatten().bincount(minlength=len(self.experts)).numpy().cumsum()
        y = torch.zeros_like(x)
        for expert, start, end in zip(self.experts, [0, *ends], ends, strict=False):
            rows = order[start:end] // CHOSEN
            out = expert(x[rows]).mul_(weights.view(-1, 1)[order[start:end]])
            y.scatter_add_(0, rows[:, None].repeat(1, WIDTH), out)
        return y


class DenseGates(Mixture):
    """Each expert takes the rows whose gate for it is not zero."""

    def mix(self, x, weights, chosen):
        gates = x.new_zeros(len(x), len(self.experts)).scatter(1, chosen, weights)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = gates[:, number] > 0
            y[rows] += expert(x[rows]) * gates[rows, number][:, None]
        return y


class AllExperts(Mixture):
    def mix(self, x, weights, chosen):
        results = torch.stack([expert(x) for expert in self.experts], 1)
        return torch.einsum("tk,tkd->td", weights, results.gather(1, chosen[..., None].expand(-1, -1, WIDTH)))


class IndexedWeights(Mixture):
    def __init__(self):
        super().__init__()
        del self.experts
        self.up = nn.Parameter(torch.zeros(EXPERTS, HIDDEN, WIDTH))
        self.down = nn.Parameter(torch.zeros(EXPERTS, HIDDEN, WIDTH))

    def mix(self, x, weights, chosen):
        hidden = torch.einsum("td,tkhd->tkh", x, self.up[chosen]).relu()
        return (torch.einsum("tkh,tkhd->tkd", hidden, self.down[chosen]) * weights[..., None]).sum(1)


class Switch(Mixture):
    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        y = x.clone()
        for number, expert in enumerate(self.experts):
            y[chosen == number] = expert(x[chosen == number])
        return y * weights[..., None]


class UnlikeExperts(WhereLoop):
    def __init__(self):
        super().__init__(4)
        self.experts = nn.ModuleList([Gated(), Mlp(), Mlp(10), nn.Identity()])


class OneAfterAnother(WhereLoop):
    """It takes the best expert, hides it, and takes the best again."""

    def forward(self, x):
        rows = x.flatten(0, 1)
        scores = self.router(rows).softmax(-1)
        first = scores.argmax(-1, keepdim=True)
        chosen = torch.cat([first, scores.scatter(1, first, 0).argmax(-1, keepdim=True)], 1)
        return self.mix(rows, scores.gather(1, chosen), chosen).view(x.shape)


class StackedLoop(Mixture):
    """The experts are slices of two parameters."""

    def __init__(self):
        super().__init__()
        del self.experts
        self.matrices = nn.Parameter(torch.zeros(EXPERTS, WIDTH, WIDTH))
        self.biases = nn.Parameter(torch.zeros(EXPERTS, WIDTH))

    def mix(self, x, weights, chosen):
        y = torch.zeros_like(x)
        for number in torch.bincount(chosen.flatten()).nonzero()[:, 0]:
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            y[rows] += (x[rows] @ self.matrices[number] + self.biases[number]).tanh() * weights[
                rows, slots, None
            ]
        return y
