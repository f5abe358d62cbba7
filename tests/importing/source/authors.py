"""A small GPT as source code, with its sizes spelled in whatever way a test needs."""

import random
from functools import cache

import torch
from torch.nn import functional as F

BLOCK = """
import math
import torch
from torch import nn
from torch.nn import functional as F

class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln2(x))
"""


def gpt(parameters, vocabulary, width, heads, context, result="logits"):
    return f"""
class GPT(nn.Module):
    def __init__(self, {parameters}):
        super().__init__()
        self.tok, self.pos = nn.Embedding({vocabulary}, {width}), nn.Embedding({context}, {width})
        self.blocks = nn.Sequential(Block({width}, {heads}), Block({width}, {heads}), nn.LayerNorm({width}))
        self.head = nn.Linear({width}, {vocabulary})

    def forward(self, idx, targets=None):
        logits = self.head(self.blocks(self.tok(idx) + self.pos(torch.arange(idx.shape[1]))))
        return {result}
"""


ARGUMENTS = ("vocab_size, d_model=64, n_heads=4, seq_len=128", "vocab_size", "d_model", "n_heads", "seq_len")
WITH_DEFAULTS = BLOCK + gpt(*ARGUMENTS)
WORDS = ["the", "then", "there", "other", "her", "hen", "tern", "rent", "north", "throne", "tenor", "heron"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=6000))
CHARS = sorted(set(TEXT))


def defined(code, name="GPT"):
    scope = {}
    exec(code, scope)
    torch.manual_seed(0)
    return scope[name]


@cache
def trained():
    """It has 8 heads, where the class's default is 4."""
    return train(defined(WITH_DEFAULTS)(len(CHARS), 32, 8, 16))


def train(model):
    ids = torch.tensor([CHARS.index(char) for char in TEXT])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        windows = ids[torch.randint(len(ids) - 17, (16, 1)) + torch.arange(17)]
        F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()
