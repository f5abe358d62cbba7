"""`--source`: the author's own class, in files as people leave them."""

import json
import random

import pytest
import torch
from torch.nn import functional as F

from gptserve_model.errors import ModelError
from tests.importing.checking import assert_same_model, imported, through_source
from tests.support.running import server_process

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


@pytest.fixture(scope="module")
def trained():
    """With 8 heads, where the class's default is 4."""
    scope = {}
    exec(WITH_DEFAULTS, scope)
    torch.manual_seed(0)
    model, ids = scope["GPT"](len(CHARS), 32, 8, 16), torch.tensor([CHARS.index(char) for char in TEXT])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        windows = ids[torch.randint(len(ids) - 17, (16, 1)) + torch.arange(17)]
        F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.mark.slow
def test_a_default_proves_nothing_so_the_text_decides_and_it_is_served(trained, tmp_path):
    (tmp_path / "model.py").write_text(WITH_DEFAULTS)
    (tmp_path / "input.txt").write_text(TEXT)
    torch.save(trained.state_dict(), tmp_path / "ckpt.pt")
    with server_process("ckpt.pt", "--source", "model.py", "--chars", "input.txt", cwd=tmp_path) as (
        _,
        client,
    ):
        answer = client.post("/generate", json={"prompt": "the", "temperature": 0, "max_tokens": 40}).json()
        assert "matches your own class" in client.startup_log
        assert "heads is 8" in client.startup_log
    ids = [CHARS.index(char) for char in "the"]
    for _ in range(40):
        ids.append(int(trained(torch.tensor([ids[-16:]]))[0, -1].argmax()))
    assert answer["text"] == "".join(CHARS[id_] for id_ in ids[3:])


def test_with_no_text_it_asks_for_the_head_count(trained, tmp_path):
    with pytest.raises(ModelError, match=r"proves nothing[\s\S]*--heads N"):
        through_source(tmp_path, trained, WITH_DEFAULTS)
    assert_same_model(through_source(tmp_path, trained, WITH_DEFAULTS, set=["n_heads=8"]), trained)
    with pytest.raises(ModelError, match="--set n_haeds"):
        through_source(tmp_path, trained, WITH_DEFAULTS, set=["n_haeds=8"])


def test_an_untrained_model_has_no_clear_winner(trained, tmp_path):
    (tmp_path / "input.txt").write_text(TEXT)
    untrained = type(trained)(len(CHARS), 32, 8, 16)
    with pytest.raises(ModelError, match="no value clearly wins"):
        through_source(tmp_path, untrained, WITH_DEFAULTS, chars=tmp_path / "input.txt", tokenizer=None)


@pytest.mark.usefixtures("real_worker")
def test_a_script_that_trains_on_import_does_not_run(trained, tmp_path):
    marker = str(tmp_path / "ran")
    (tmp_path / "settings.py").write_text(f"n_head = 2 * 4\nopen({marker!r}, 'w')\n")
    script = f"""
!pip install something
import a_package_that_is_not_installed
from settings import *
n_embd, block_size = 32, 16
device = 'cuda'
log = open({marker!r}, 'w')
with open('input.txt') as file:
    text = file.read()
vocab_size = len(set(text))
{BLOCK}
{gpt("", "vocab_size", "n_embd", "n_head", "block_size", "logits.to(device).view(-1, vocab_size), None")}
model = GPT().to(device)
while True:
    torch.save(model, {marker!r})
"""
    assert_same_model(through_source(tmp_path, trained, script), trained)
    assert {path.name for path in tmp_path.iterdir()} == {"settings.py", "model.py", "ckpt.pt"}


def test_a_notebook_with_an_earlier_draft_and_last_position_logits(trained, tmp_path):
    cells = [
        "%%bash\nls -l | wc",
        BLOCK + "class GPT(nn.Module):\n    pass",
        "this cell is not Python",
        gpt(*ARGUMENTS, result="{'logits': logits[:, -1]}"),
        "%time model = None\nmodel = GPT(len(chars), d_model=32, n_heads=8)",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]}
    assert_same_model(through_source(tmp_path, trained, json.dumps(notebook), "train.ipynb"), trained)


DATACLASS = """
from dataclasses import dataclass

@dataclass
class GPTConfig:
    vocab_size: int = 50304
    n_embd: int = 768
    n_head: int = 2
    block_size: int = 1024
"""


def test_a_settings_class_is_filled_from_the_checkpoint(trained, tmp_path):
    code = (
        BLOCK
        + DATACLASS
        + gpt("config", *(f"config.{n}" for n in ("vocab_size", "n_embd", "n_head", "block_size")))
    )
    (tmp_path / "model.py").write_text(code)
    saved = {
        "state_dict": {f"model.{k}": v for k, v in trained.state_dict().items()},
        "hparams": {"heads": 8},
    }
    assert_same_model(imported(tmp_path, saved, source=f"{tmp_path / 'model.py'}:GPT"), trained)


def test_a_settings_dict_is_filled_from_config_py_unless_that_is_stale(trained, tmp_path):
    code = BLOCK + gpt(
        "cfg", "cfg['vocab_size']", "cfg['emb_dim']", "cfg['n_heads']", "cfg['context_length']"
    )
    (tmp_path / "config.py").write_text("SMALL = {'emb_dim': 32, 'n_heads': 8}")
    assert_same_model(through_source(tmp_path, trained, code), trained)
    (tmp_path / "config.py").write_text("SMALL = {'emb_dim': 768, 'n_heads': 4}")
    with pytest.raises(ModelError, match="--heads N"):
        through_source(tmp_path, trained, code)


def test_other_defaults_that_change_the_output_are_asked_for(trained, tmp_path):
    code = WITH_DEFAULTS.replace("seq_len=128", "seq_len=128, dropout=0.1, eps=1e-5, verbose=False")
    with pytest.raises(ModelError, match=r"\n  --set eps=1e-05$"):
        through_source(
            tmp_path, trained, code.replace("nn.LayerNorm(d_model)", "nn.LayerNorm(d_model, eps)"), heads=8
        )


def test_what_the_script_passes_outranks_its_constant(trained, tmp_path):
    code = "n_heads = 4\n" + WITH_DEFAULTS
    assert_same_model(through_source(tmp_path, trained, code + "GPT(len(chars), 32, 8)"), trained)
    for call in ("GPT(9, n_heads=parse().n_heads)", "def main(n_heads):\n    GPT(9, n_heads=n_heads)"):
        with pytest.raises(ModelError, match="--heads N"):
            through_source(tmp_path, trained, code + call)


FAULTS = {
    "is not causal": ("is_causal=True", "is_causal=False"),
    "mixes the rows": ("return x + self.mlp", "return x + x.mean(0) + self.mlp"),
    "finds no architecture": ("nn.ReLU()", "nn.Tanh()"),
    r"not valid Python at line \d+": ("        self.heads = heads", "  self.heads = heads"),
}


@pytest.mark.parametrize("seen", FAULTS)
def test_a_refusal_says_what_was_seen(seen, trained, tmp_path):
    with pytest.raises(ModelError, match=seen):
        through_source(tmp_path, trained, WITH_DEFAULTS.replace(*FAULTS[seen]), heads=8)


FROM_CONFIG = gpt("cfg", "cfg.vocab_size", "cfg.width", "cfg.n_heads", "cfg.seq_len")
UNSURE = {
    "two models": WITH_DEFAULTS + "a = GPT(9, n_heads=8)\nb = GPT(9, n_heads=2)",
    "two presets": WITH_DEFAULTS + "A = {'n_heads': 8}\nB = {'n_heads': 2}",
    "a copied placeholder": WITH_DEFAULTS + "n_heads = ask()\nkeywords = dict(n_heads=n_heads)",
    "a changed attribute": BLOCK + FROM_CONFIG + "class Config:\n n_heads = 4\nc = Config()\nc.n_heads = 8",
    "parsed arguments": BLOCK + FROM_CONFIG.replace("self, cfg", "self") + "cfg = parser.parse_args()",
    "keywords that are read": BLOCK + gpt("vocab_size, **more", "vocab_size", 32, "more.get('heads', 4)", 16),
    "keywords that are passed on": WITH_DEFAULTS
    + "class WrappedGPT(GPT):\n def __init__(self, vocab_size, **more):\n"
    + "  super().__init__(vocab_size, d_model=32, seq_len=16, **more)",
}


@pytest.mark.parametrize("case", UNSURE)
def test_a_head_count_that_the_code_leaves_open_is_asked_for(case, trained, tmp_path):
    with pytest.raises(ModelError, match="--heads N"):
        through_source(tmp_path, trained, UNSURE[case])


def test_an_item_that_is_set_later_counts_and_a_lambda_is_a_definition(trained, tmp_path):
    code = WITH_DEFAULTS.replace("nn.ReLU()", "make()") + "make = lambda: nn.ReLU()\n"
    code += "sizes = {'n_heads': 2}\nsizes['n_heads'] = 8"
    assert_same_model(through_source(tmp_path, trained, code), trained)


@pytest.mark.parametrize(
    ("default", "use", "answer"),
    [
        ("act=nn.GELU", "act()", "act=relu"),
        ("kind='soft'", "nn.GELU() if kind == 'soft' else nn.ReLU()", "kind=hard"),
    ],
)
def test_a_default_that_is_a_class_or_a_string_proves_nothing(default, use, answer, trained, tmp_path):
    code = WITH_DEFAULTS.replace("seq_len=128", f"seq_len=128, {default}").replace(
        "        self.head =", f"        for i in (0, 1): self.blocks[i].mlp[1] = {use}\n        self.head ="
    )
    code += "model = GPT(9, act=nn.ReLU)"
    with pytest.raises(ModelError, match=f"--set {answer.partition('=')[0]}="):
        through_source(tmp_path, trained, code, heads=8)
    assert_same_model(through_source(tmp_path, trained, code, heads=8, set=[answer]), trained)


def test_a_class_that_takes_time_first_and_requires_a_mask(trained, tmp_path):
    code = BLOCK.replace("self, x", "self, x, mask").replace("is_causal=True", "attn_mask=mask")
    code += gpt(*ARGUMENTS).partition("    def forward")[0]
    code += """
    def forward(self, src, src_mask):
        x = self.tok(src.T) + self.pos(torch.arange(len(src)))
        x = self.blocks[1](self.blocks[0](x, src_mask), src_mask)
        return self.head(self.blocks[2](x)).transpose(0, 1)
"""
    assert_same_model(through_source(tmp_path, trained, code, heads=8), trained)
