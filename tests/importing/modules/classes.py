"""Small language models of our own, each called in another way or wrong in another way."""

import threading
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

VOCAB, WIDTH, CONTEXT = 37, 16, 48


class Tiny(nn.Module):
    """One layer of attention. Its subclasses change only the way in and the way out."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.qkv, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.RMSNorm(WIDTH)
        self.dropout, self.head = nn.Dropout(0.5), nn.Linear(WIDTH, VOCAB)

    def hidden(self, ids, positions=None, mask=None, causal=True):
        positions = torch.arange(ids.shape[1]) if positions is None else positions
        x = self.tokens(ids) + self.positions(positions)
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        return self.norm(x + self.dropout(attended[:, 0]))

    def plain(self, ids):
        return self.head(self.hidden(ids))

    def forward(self, ids):
        return self.plain(ids)


class LastWithoutTargets(Tiny):
    def forward(self, ids, targets=None):
        if targets is None:
            return self.head(self.hidden(ids)[:, [-1], :]), None
        logits = self.plain(ids)
        return logits, F.cross_entropy(logits.view(-1, VOCAB), targets.view(-1))


class WithPositions(Tiny):
    def forward(self, ids, positions):
        return self.head(self.hidden(ids, positions + 0))


class WithOneRowOfPositions(Tiny):
    """Its default is of no use, and the rows of a batch share their positions."""

    def forward(self, ids, input_pos=None):
        return self.head(self.hidden(ids, torch.arange(CONTEXT).gather(0, input_pos)))


class TimeFirst(Tiny):
    def forward(self, ids):
        return self.plain(ids.T).transpose(0, 1).log_softmax(-1).reshape(-1, VOCAB)


class WithMask(Tiny):
    def forward(self, ids, mask=None):
        return self.head(self.hidden(ids, mask=None if mask is None else mask != 0, causal=False))


class HiddenFirst(Tiny):
    def forward(self, ids):
        return self.hidden(ids), self.plain(ids)


class InDict(Tiny):
    def forward(self, ids):
        return {"next_but_one": self.plain(ids).flip(-1), "logits": self.plain(ids)}


@dataclass
class Output:
    loss: object
    scores: object


class InDataclass(Tiny):
    def forward(self, ids):
        return Output(None, self.plain(ids))


class OnlyLoss(Tiny):
    def forward(self, ids, targets):
        return F.cross_entropy(self.plain(ids).transpose(1, 2), targets)


class ShiftsItself(Tiny):
    def forward(self, ids):
        return F.cross_entropy(self.plain(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


class SlicesLast(Tiny):
    def forward(self, ids):
        return self.head(self.hidden(ids)[:, -1])


class OnlyLast(Tiny):
    def forward(self, ids):
        return self.head(self.hidden(ids).select(1, ids.shape[1] - 1))


class Flat(Tiny):
    def forward(self, ids):
        assert ids.ndim == 1
        return self.plain(ids[None])[0]


class Chunked(Tiny):
    def forward(self, ids):
        return self.plain(ids.view(len(ids), -1, 8).flatten(1))


class FixedLength(Tiny):
    def forward(self, ids):
        assert ids.shape[1] == CONTEXT
        return self.plain(ids)


class NamesItsDevice(Tiny):
    def forward(self, ids):
        return self.head(self.hidden(ids.cuda(), torch.arange(ids.shape[1], device="cuda").to("cuda:1")))


CONVENTIONS = [
    Tiny,
    LastWithoutTargets,
    WithPositions,
    WithOneRowOfPositions,
    TimeFirst,
    WithMask,
    HiddenFirst,
    InDict,
    InDataclass,
    OnlyLoss,
    ShiftsItself,
    SlicesLast,
    OnlyLast,
    Flat,
    Chunked,
    FixedLength,
    NamesItsDevice,
]


class Untidy(Tiny):
    """It has what `copy.deepcopy` refuses or gets wrong, and its forward changes its own state."""

    def __init__(self):
        super().__init__()
        self.tokens.max_norm = 1.0
        self.lock, self.product = threading.Lock(), self.head.weight * 2
        self.register_buffer("calls", torch.zeros(()))
        self.lengths, self.cache = [], None
        dropout, head = self.dropout, self.head
        self.finish = lambda x: head(dropout(x))

    def forward(self, ids):
        self.calls += 1
        self.lengths.append(ids.shape[1])
        self.cache = torch.rand(3)
        return self.finish(self.hidden(ids))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def plain(self, ids):
        return self(ids)[0]

    def forward(self, ids, state=None):
        hidden, state = self.lstm(self.tokens(ids), state)
        return 8 * self.head(hidden), state


class Unmasked(Tiny):
    def forward(self, ids):
        return self.head(self.hidden(ids, causal=False))


class MixesRows(Tiny):
    def forward(self, ids):
        x = self.hidden(ids)
        x = x - x.mean(0)
        return self.head(x)


class AlwaysDrops(Tiny):
    def forward(self, ids):
        x = F.dropout(self.hidden(ids), 0.1)
        return self.head(x)


class PoolsPairs(Tiny):
    def forward(self, ids):
        x, partners = self.hidden(ids), (torch.arange(ids.shape[1]) | 1).clamp(max=ids.shape[1] - 1)
        x = x + x[:, partners]
        return self.head(x)


class LooksAheadLate(Tiny):
    def forward(self, ids):
        x = self.hidden(ids)
        if ids.shape[1] > 40:
            x = x + x.roll(-1, 1)
        return self.head(x)


class LacksBatchFirst(Tiny):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH)

    def forward(self, ids):
        x = self.lstm(self.hidden(ids))[0]
        return self.head(x)


class TakesARoot(Tiny):
    def forward(self, ids):
        x = self.hidden(ids).sqrt()
        return self.head(x)


class Broken(Tiny):
    def forward(self, ids):
        return self.plain(ids) * {}["scale"]


class Headless(Tiny):
    def forward(self, ids):
        return self.hidden(ids)


class WithRotation(Tiny):
    def __init__(self):
        super().__init__()
        self.register_buffer("rotation", torch.randn(WIDTH, WIDTH) / 4)

    def forward(self, ids):
        return self.head(self.hidden(ids) @ self.rotation)


class InsistsOnBfloat16(Tiny):
    def __init__(self):
        super().__init__()
        self.register_buffer("gains", torch.rand(WIDTH).bfloat16())

    def forward(self, ids):
        assert self.gains.dtype == torch.bfloat16
        return self.head(self.hidden(ids) * self.gains)


class Moody(Recurrent):
    """It fails on one input that no check tries."""

    def forward(self, ids):
        if ids[0, :3].tolist() == [7, 7, 7]:
            raise ValueError("three sevens")
        return super().forward(ids)


CHARACTERS = list("abcdefghijklmnopqrstuvwxyz .,0123456!")


@torch.no_grad()
def greedy(module, ids, count):
    """The author's own loop, which crops to the context."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(module.eval().plain(torch.tensor([ids[-CONTEXT:]]))[0, -1].argmax()))
    return ids[-count:]


def built(kind):
    torch.manual_seed(0)
    return kind()
