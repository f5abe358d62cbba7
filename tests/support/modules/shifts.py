"""Ways to read the tokens just before."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.modules.stack import WIDTH


class PaddedShift(nn.Linear):
    """A third of the features come from one token back, and a third from two."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        parts = [F.pad(part, (0, 0, lag, 0))[:, : x.shape[1]] for lag, part in enumerate(x.chunk(3, -1))]
        return super().forward(torch.cat(parts, -1))


class RolledShift(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        before = x.roll(1, 1)
        before[:, 0] = 0
        return torch.lerp(x, super().forward(before), 0.25)


class RepeatedFirst(nn.Module):
    """The first token stands in for the one before it, so zeros would be wrong."""

    def forward(self, x):
        return x * torch.cat([x[:, :1], x[:, :-1]], 1).sigmoid()


class Depthwise(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 4, padding=3, groups=WIDTH)

    def forward(self, x):
        return F.silu(super().forward(x.mT))[..., : x.shape[1]].mT


class Dilated(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, 2 * WIDTH, 3, dilation=2, groups=2)

    def forward(self, x):
        return F.glu(super().forward(F.pad(x.mT, (4, 0))), 1).mT
