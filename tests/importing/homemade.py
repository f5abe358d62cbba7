"""A from-scratch GPT in which every name, layout and option is a choice. It shares no code with ours."""

import math
import random

import torch
from torch import nn

VOCABULARY, CONTEXT = 53, 24
CHOICES = {
    "qkv": [
        "fused",
        "interleaved",
        "kqv",
        "split",
        "per head",
        "per head fused",
        "3-D",
        "q and kv",
        "x @ W",
        "list",
    ],
    "mlp": ["plain", "plain", "x @ W", "gated", "numbered gate", "fused gate", "gate last"],
    "activation": ["gelu", "gelu_tanh", "relu", "relu2", "silu"],
    "norm": ["layernorm", "layernorm", "rmsnorm", "unbiased", "no weights"],
    "positions": ["learned", "learned", "buffer", "sinusoidal", "halves", "neighbours", "none"],
    "post_norm": [False, False, True],
    "eps": [1e-5, 1e-6, 1e-8],
    "base": [1e4, 1e6],
    "scale_by_width": [False, False, True],
    "scale_embedding": [False, False, True],
    "final_norm": [True, True, False],
    "tied": [False, True],
    "bias": [False, True],
    "grouped": [False, False, True],
    "qk_norm": [False, False, False, True],
    "heads": [2, 3, 6],
    "layers": [1, 2, 3],
    "names": [0, 1, 2, 3],
}
USUAL = {name: values[0] for name, values in CHOICES.items()} | {"heads": 3, "layers": 2}
NAMES = {
    "tokens": ["wte", "tokenEmbedding", "embed", "E"],
    "positions": ["wpe", "positionEmbedding", "pos_embed", "P"],
    "blocks": ["h", "decoderBlocks", "layers", "stack"],
    "attention": ["attn", "selfAttention", "mha", "mixer"],
    "fused": ["c_attn", "toQKV", "in_projection", "project"],
    "q": ["q_proj", "toQueries", "Wq", "query"],
    "k": ["k_proj", "toKeys", "Wk", "key"],
    "v": ["v_proj", "toValues", "Wv", "value"],
    "out": ["c_proj", "unifyHeads", "Wo", "dense"],
    "mlp": ["mlp", "feedForward", "ffn", "net"],
    "up": ["c_fc", "expand", "fc1", "linear_in"],
    "down": ["c_proj", "contract", "fc2", "linear_out"],
    "norm1": ["ln_1", "preAttentionNorm", "norm1", "norm_a"],
    "norm2": ["ln_2", "mlpNorm", "norm2", "norm_b"],
    "gain": ["weight", "gamma", "scale", "g"],
    "shift": ["bias", "beta", "shift", "b"],
    "final": ["ln_f", "finalNorm", "norm", "last"],
    "head": ["lm_head", "toLogits", "fc", "decoder"],
}
ACTIVATIONS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "silu": lambda x: x * torch.sigmoid(x),
}


def random_options(seed):
    rng = random.Random(seed)
    options = {name: rng.choice(values) for name, values in CHOICES.items()}
    # A config has one epsilon, and folding the unbiased variance away would need a second for QK norm.
    return options | {"qk_norm": options["qk_norm"] and options["norm"] != "unbiased"}


class Homemade:
    """Parameters are made, under their authors' names, as the first forward pass asks for them."""

    def __init__(self, width=48, **options):
        self.options, self.width, self.state = USUAL | options, width, {}
        self.names = {role: names[self.options["names"]] for role, names in NAMES.items()}
        self._generator = torch.Generator().manual_seed(0)
        self(torch.zeros(1, CONTEXT, dtype=torch.int64))

    def __call__(self, ids):
        options, names = self.options, self.names
        table = self.tensor(f"{names['tokens']}.weight", VOCABULARY, self.width, scale=0.3)
        x = table[ids] * (math.sqrt(self.width) if options["scale_embedding"] else 1)
        if options["positions"] == "learned":
            x = x + self.tensor(names["positions"], 1, CONTEXT, self.width, scale=0.3)[:, : ids.shape[1]]
        elif options["positions"] in ("buffer", "sinusoidal"):
            angles = torch.arange(CONTEXT)[:, None] / 10_000 ** (
                torch.arange(self.width) // 2 * 2 / self.width
            )
            waves = torch.where(torch.arange(self.width) % 2 == 0, angles.sin(), angles.cos())
            if options["positions"] == "buffer":
                self.state["encoding.pe"] = waves[:, None]
            x = x + waves[: ids.shape[1]]
        for layer in range(options["layers"]):
            at = f"{names['blocks']}.{layer}"
            for part, norm in ((self.attention, names["norm1"]), (self.mlp, names["norm2"])):
                if options["post_norm"]:
                    x = self.norm(x + part(x, at), f"{at}.{norm}")
                else:
                    x = x + part(self.norm(x, f"{at}.{norm}"), at)
        x = self.norm(x, names["final"]) if options["final_norm"] else x
        if options["tied"]:
            self.state[f"{names['head']}.weight"] = table
        return self.linear(x, names["head"], VOCABULARY)

    def tensor(self, name, *shape, scale, mean=0.0):
        if name not in self.state:
            self.state[name] = mean + scale * torch.randn(shape, generator=self._generator)
        return self.state[name]

    def linear(self, x, name, outputs, transposed=False):
        scale = x.shape[-1] ** -0.5
        if transposed:
            y = x @ self.tensor(f"{name}.W", x.shape[-1], outputs, scale=scale)
        else:
            y = x @ self.tensor(f"{name}.weight", outputs, x.shape[-1], scale=scale).T
        bias = f"{name}.b" if transposed else f"{name}.bias"
        return y + self.tensor(bias, outputs, scale=0.2) if self.options["bias"] else y

    def norm(self, x, name, kind=None):
        kind, size = kind or self.options["norm"], x.shape[-1]
        x = x if kind == "rmsnorm" else x - x.mean(-1, keepdim=True)
        x = x / ((x * x).sum(-1, keepdim=True) / (size - (kind == "unbiased")) + self.options["eps"]).sqrt()
        if kind != "no weights":
            x = x * self.tensor(f"{name}.{self.names['gain']}", size, scale=0.2, mean=1.0)
        if kind in ("layernorm", "unbiased"):
            x = x + self.tensor(f"{name}.{self.names['shift']}", size, scale=0.2)
        return x

    def queries_keys_values(self, x, at):
        """Each [batch, tokens, heads, size]."""
        style, names, heads, width = self.options["qkv"], self.names, self.options["heads"], self.width
        size = width // heads
        kv = size if self.options["grouped"] and style in ("fused", "split", "q and kv") else width
        if style in ("fused", "kqv"):
            parts = self.linear(x, f"{at}.{names['fused']}", width + 2 * kv).split([width, kv, kv], -1)
            parts = parts if style == "fused" else (parts[1], parts[0], parts[2])
        elif style == "interleaved":
            return (
                self.linear(x, f"{at}.{names['fused']}", 3 * width).unflatten(-1, (heads, 3, size)).unbind(-2)
            )
        elif style == "per head fused":
            each = [self.linear(x, f"{at}.heads.{head}.qkv", 3 * size) for head in range(heads)]
            return torch.stack(each, -2).chunk(3, -1)
        elif style == "per head":
            each = [[self.linear(x, f"{at}.heads.{h}.{names[c]}", size) for c in "kqv"] for h in range(heads)]
            return [torch.stack([head[index] for head in each], -2) for index in (1, 0, 2)]
        elif style == "3-D":
            return [
                torch.einsum(
                    "btw,hws->bths", x, self.tensor(f"{at}.W_{c}", heads, width, size, scale=width**-0.5)
                )
                + self.tensor(f"{at}.b_{c}", heads, size, scale=0.2)
                for c in "QKV"
            ]
        elif style == "q and kv":
            parts = (self.linear(x, f"{at}.to_q", width), *self.linear(x, f"{at}.to_kv", 2 * kv).chunk(2, -1))
        elif style == "list":
            parts = [self.linear(x, f"{at}.linears.{index}", width) for index in range(3)]
        else:
            sizes = {"v": kv, "k": kv, "q": width}
            parts = [self.linear(x, f"{at}.{names[c]}", n, style == "x @ W") for c, n in sizes.items()][::-1]
        return [part.unflatten(-1, (-1, size)) for part in parts]

    def rotate(self, x):
        size, style = x.shape[-1], self.options["positions"]
        if style not in ("halves", "neighbours"):
            return x
        angles = torch.arange(x.shape[1])[:, None, None] / self.options["base"] ** (
            torch.arange(0, size, 2) / size
        )
        pairs = (
            torch.complex(*x.chunk(2, -1)) if style == "halves" else torch.complex(x[..., ::2], x[..., 1::2])
        )
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return (
            torch.cat([turned.real, turned.imag], -1)
            if style == "halves"
            else torch.view_as_real(turned).flatten(-2)
        )

    def attention(self, x, block):
        at, options, tokens = f"{block}.{self.names['attention']}", self.options, x.shape[1]
        q, k, v = self.queries_keys_values(x, at)
        if options["qk_norm"]:
            q, k = self.norm(q, f"{at}.q_norm", "rmsnorm"), self.norm(k, f"{at}.k_norm", "rmsnorm")
        mask = self.state[f"{at}.mask"] = torch.full((1, 1, CONTEXT, CONTEXT), -math.inf).triu(1)
        scores = self.rotate(q).transpose(1, 2) @ self.rotate(k).permute(0, 2, 3, 1)
        scores = scores / math.sqrt(self.width if options["scale_by_width"] else q.shape[-1])
        mixed = ((scores + mask[..., :tokens, :tokens]).softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)
        if options["qkv"] == "3-D":
            out = self.tensor(f"{at}.W_O", *mixed.shape[2:], self.width, scale=self.width**-0.5)
            return torch.einsum("bths,hsw->btw", mixed, out)
        name = "linears.3" if options["qkv"] == "list" else self.names["out"]
        return self.linear(mixed.flatten(2), f"{at}.{name}", self.width, options["qkv"] == "x @ W")

    def mlp(self, x, block):
        at, style, names = f"{block}.{self.names['mlp']}", self.options["mlp"], self.names
        activation, hidden, down = ACTIVATIONS[self.options["activation"]], 80, names["down"]
        if style == "gated":
            x = self.linear(x, f"{at}.up_proj", hidden) * activation(
                self.linear(x, f"{at}.gate_proj", hidden)
            )
        elif style == "numbered gate":
            x, down = (
                activation(self.linear(x, f"{at}.w1", hidden)) * self.linear(x, f"{at}.w3", hidden),
                "w2",
            )
        elif style in ("fused gate", "gate last"):
            first, second = self.linear(x, f"{at}.{names['up']}", 2 * hidden).chunk(2, -1)
            x = activation(first) * second if style == "fused gate" else first * activation(second)
        else:
            x = activation(self.linear(x, f"{at}.{names['up']}", hidden, style == "x @ W"))
        return self.linear(x, f"{at}.{down}", self.width, style == "x @ W")


class FromTorchLayers(nn.Module):
    """The other common way: torch's own layers."""

    def __init__(self, causal=True, **layer_options):
        super().__init__()
        torch.manual_seed(0)
        self.causal = causal
        self.embedding, self.position = nn.Embedding(VOCABULARY, 48), nn.Embedding(CONTEXT, 48)
        self.body = nn.ModuleList(nn.TransformerEncoderLayer(48, 6, 64, **layer_options) for _ in range(2))
        self.readout = nn.Linear(48, VOCABULARY)
        for parameter in self.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        self.eval()

    def forward(self, ids):
        x = self.embedding(ids) + self.position.weight[: ids.shape[1]]
        for layer in self.body:
            x = layer(
                x, nn.Transformer.generate_square_subsequent_mask(ids.shape[1]) if self.causal else None
            )
        return self.readout(x)
