"""A small rotary GPT, as source code and briefly trained on English, for tests that need a real loss."""

import re
import string
from functools import cache
from pydoc_data.topics import topics

import torch
from torch.nn import functional as F

CHARS = sorted(string.ascii_letters + "\n .,;:'-?!()")  # 64, so that two fewer look like padding
TEXT = "".join(CHARS) + re.sub(r"[^A-Za-z\n.,;:'?!()]+", " ", " ".join(topics.values()))[:150_000]
CONSTANTS = {"N_HEADS": 2, "ROPE_BASE": 100.0, "BLOCK_SIZE": 64, "WINDOW": None, "SHARPNESS": 1.0}
CLASS = """
import torch
from torch import nn
from torch.nn import functional as F

def rotate(x):
    size, length = x.shape[-1], x.shape[-2]
    angles = torch.arange(length)[:, None] * ROPE_BASE ** -(torch.arange(0, size, 2) / size)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.ln2 = nn.RMSNorm(32), nn.RMSNorm(32)
        self.qkv, self.proj = nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, N_HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        seen = seen.triu(1 - WINDOW) if WINDOW else seen
        y = F.scaled_dot_product_attention(rotate(q) * SHARPNESS, rotate(k), v, seen)
        x = x + self.proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln2(x))

class GPT(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tok, self.blocks = nn.Embedding(vocab_size, 32), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.RMSNorm(32), nn.Linear(32, vocab_size)

    def forward(self, idx):
        x = self.norm(self.blocks(self.tok(idx)))
        return self.head(x)
"""


def source(**changes):
    return "".join(f"{name} = {value}\n" for name, value in (CONSTANTS | changes).items()) + CLASS


def build(code, vocab_size=64):
    scope = {}
    exec(code, scope)
    torch.manual_seed(0)
    return scope["GPT"](vocab_size).eval()


def train(model, ids, steps):
    ids, optimizer = torch.tensor(ids), torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(steps):
        windows = ids[torch.randint(len(ids) - 65, (8, 1)) + torch.arange(65)]
        F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@cache
def trained(steps=300, characters=None, **changes):
    return train(build(source(**changes)), [CHARS.index(char) for char in TEXT[:characters]], steps)
