"""`--source` with a class: settings that are wrong together, or that depend on each other."""

from functools import cache

import pytest

from gptserve_model.errors import ModelError
from tests.importing.checking import assert_same_model, through_source
from tests.importing.source.authors import BLOCK, CHARS, TEXT, WITH_DEFAULTS, defined, gpt, train, trained

PARTLY_ROTARY = """
import torch
from torch import nn
from torch.nn import functional as F

class GPT(nn.Module):
    def __init__(self, vocab_size, width=512, heads=8, share=0.25):
        super().__init__()
        self.heads, self.rotated = heads, int(width // heads * share)
        self.tokens, self.qkv = nn.Embedding(vocab_size, width), nn.Linear(width, 3 * width)
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, vocab_size))

    def rotate(self, x):
        angles = torch.arange(x.shape[2])[:, None] * 10 ** -torch.linspace(0, 1, self.rotated // 2)
        a, b = x[..., : self.rotated].chunk(2, -1)
        turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return torch.cat([*turned, x[..., self.rotated :]], -1)

    def forward(self, ids):
        x = self.tokens(ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.head(x + y.transpose(1, 2).flatten(2))
"""


@cache
def wholly_rotary():
    return train(defined(PARTLY_ROTARY)(len(CHARS), 32, 4, 1.0))


@pytest.fixture
def with_text(tmp_path):
    (tmp_path / "input.txt").write_text(TEXT)
    return {"chars": tmp_path / "input.txt", "tokenizer": None, "context": 16}


def test_values_that_cannot_run_together_lose(with_text, tmp_path, said):
    theirs = wholly_rotary()
    with pytest.raises(ModelError, match=r"rules out share = 0.25 \(1.0: [\s\S]*--set share=VALUE"):
        through_source(tmp_path, theirs, PARTLY_ROTARY, **with_text)
    assert "heads is 4" in said.text
    assert_same_model(through_source(tmp_path, theirs, PARTLY_ROTARY, **with_text, set=["share=1.0"]), theirs)


def test_an_optional_size_that_a_given_setting_requires_is_found(tmp_path):
    code = PARTLY_ROTARY.replace("share=0.25", "share=0.25, wide=False, inner=None")
    code = code.replace("64", "inner if wide else 64")
    theirs = defined(code)(9, 32, 4, 0.25, True, 80)
    assert_same_model(through_source(tmp_path, theirs, code, heads=4, context=16, set=["wide=True"]), theirs)


def test_a_default_head_count_that_loads_and_cannot_run_is_replaced(with_text, tmp_path):
    code = WITH_DEFAULTS.replace("n_heads=4", "n_heads=6")
    with pytest.raises(ModelError, match="--heads N"):
        through_source(tmp_path, trained(), code)
    assert_same_model(through_source(tmp_path, trained(), code, **with_text), trained())


STRIDED = """
import torch
from torch import nn
from torch.nn import functional as F

class GPT(nn.Module):
    def __init__(self, vocab_size, width=512, heads=2, strided=False):
        super().__init__()
        self.heads, self.strided = heads, strided
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(16, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, vocab_size))

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        qkv = self.qkv(x).unflatten(-1, (3, -1))
        qkv = qkv.unflatten(-1, (-1, self.heads)).mT if self.strided else qkv.unflatten(-1, (self.heads, -1))
        y = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)
        return self.head(x + (y.mT if self.strided else y).flatten(2))
"""


def test_two_wrong_settings_of_attention_do_not_hide_each_other(with_text, tmp_path):
    theirs = train(defined(STRIDED)(len(CHARS), 32, 8, True))
    assert_same_model(through_source(tmp_path, theirs, STRIDED, **with_text), theirs)


@pytest.mark.parametrize("read", ["self.gain", "cfg.get('gain', 1.0)"])
def test_a_setting_that_a_correction_switches_on_is_tested_too(read, with_text, tmp_path, said):
    code = BLOCK + gpt(
        "cfg", len(CHARS), 32, 8, 16, "logits * self.scale() if self.has_output else 0 * logits"
    )
    code = code.replace(
        "        self.head =",
        "        self.has_output = cfg.get('has_output', False)\n"
        + ("        self.gain = cfg.get('gain', 1.0)\n" if read == "self.gain" else "")
        + f"        self.scale = lambda: {read}\n        self.head =",
    )
    assert_same_model(through_source(tmp_path, trained(), code, **with_text), trained())
    assert "Unproven: gain = 1.0 (a default)" in said.text


def test_a_default_switch_that_loses_within_the_margin_is_asked_for(with_text, tmp_path):
    code = BLOCK + gpt(
        "nudge=True", len(CHARS), 32, 8, 16, "logits + self.nudge * torch.eye(logits.shape[-1])[0]"
    )
    code = code.replace("        self.head =", "        self.nudge = float(nudge)\n        self.head =")
    with pytest.raises(ModelError, match=r"speaks against nudge = True[\s\S]*--set nudge=VALUE"):
        through_source(tmp_path, trained(), code, **with_text)
