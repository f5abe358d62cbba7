"""`--source` with a class: finding its settings, in files as people leave them."""

import copy
import json
import textwrap

import pytest
import torch

from gptserve_model.errors import ModelError
from tests.importing.checking import assert_same_model, imported, through_source
from tests.importing.source import authors
from tests.importing.source.authors import ARGUMENTS, BLOCK, CHARS, TEXT, WITH_DEFAULTS, defined, gpt
from tests.support.running import server_process


@pytest.fixture
def trained():
    return authors.trained()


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


def test_a_16_bit_checkpoint_keeps_its_precision(trained, tmp_path):
    theirs = copy.deepcopy(trained).bfloat16()
    ours = through_source(tmp_path, theirs, WITH_DEFAULTS, set=["n_heads=8"])
    torch.testing.assert_close(ours.weights, dict(theirs.state_dict()), rtol=0, atol=0)


def test_with_no_text_it_asks_for_the_head_count(trained, tmp_path):
    with pytest.raises(ModelError, match=r"no --text[\s\S]*--heads N \(one of 1, 2, 4, 8, 16, 32\)"):
        through_source(tmp_path, trained, WITH_DEFAULTS)
    assert_same_model(through_source(tmp_path, trained, WITH_DEFAULTS, set=["n_heads=8"]), trained)
    with pytest.raises(ModelError, match="--set n_haeds"):
        through_source(tmp_path, trained, WITH_DEFAULTS, set=["n_haeds=8"])


def test_an_untrained_model_has_no_clear_winner(trained, tmp_path):
    (tmp_path / "input.txt").write_text(TEXT)
    untrained = type(trained)(len(CHARS), 32, 8, 16)
    with pytest.raises(ModelError, match="no value clearly wins"):
        through_source(tmp_path, untrained, WITH_DEFAULTS, chars=tmp_path / "input.txt", tokenizer=None)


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


def notebook_with_a_draft(last_cell):
    cells = [WITH_DEFAULTS.replace("nn.ReLU()", "nn.GELU()"), last_cell]
    return json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]})


@pytest.mark.parametrize(
    "cell",
    ["files = !ls" + WITH_DEFAULTS, "nn.Linear?" + WITH_DEFAULTS, textwrap.indent(WITH_DEFAULTS, "  ")],
    ids=["captured", "help", "indented"],
)
def test_a_cell_that_ipython_runs_replaces_an_earlier_draft(cell, trained, tmp_path):
    assert_same_model(
        through_source(tmp_path, trained, notebook_with_a_draft(cell), "a.ipynb", heads=8), trained
    )


def test_a_broken_cell_that_holds_a_definition_is_named(trained, tmp_path, said):
    notebook = notebook_with_a_draft(WITH_DEFAULTS.replace("import math", "import\N{NO-BREAK SPACE}math"))
    through_source(tmp_path, trained, notebook, "a.ipynb", heads=8)
    assert "cell 2 of a.ipynb, which defines Block, is passed over: invalid non-printable" in said.text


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


def test_other_defaults_are_used_and_named_if_they_change_the_output(trained, tmp_path, said):
    code = WITH_DEFAULTS.replace("seq_len=128", "seq_len=128, dropout=0.1, eps=1e-5, verbose=False")
    code = code.replace("nn.LayerNorm(d_model)", "nn.LayerNorm(d_model, eps)")
    assert_same_model(through_source(tmp_path, trained, code, heads=8), trained)
    assert said.text.rstrip().endswith("Unproven: eps = 1e-05 (a default).")


def test_a_default_head_count_is_not_asked_for_if_all_the_default_sizes_fit(trained, tmp_path, said):
    code = WITH_DEFAULTS.replace("d_model=64, n_heads=4", "d_model=32, n_heads=8")
    assert_same_model(through_source(tmp_path, trained, code), trained)
    assert "Unproven: heads = 8 (a default)" in said.text


def test_what_the_script_passes_outranks_its_constant(trained, tmp_path):
    code = "n_heads = 4\n" + WITH_DEFAULTS
    assert_same_model(through_source(tmp_path, trained, code + "GPT(len(chars), 32, 8)"), trained)
    for call in ("GPT(9, n_heads=parse().n_heads)", "def main(n_heads):\n    GPT(9, n_heads=n_heads)"):
        with pytest.raises(ModelError, match="--heads N"):
            through_source(tmp_path, trained, code + call)


FAULTS = {
    r"is not causal.* at .*model.py:\d+": ("is_causal=True", "is_causal=False"),
    "mixes the rows": ("return x + self.mlp", "return x + x.mean(0) + self.mlp"),
    "draws a tensor at random": ("self.heads = heads", "self.heads, self.noise = heads, torch.randn(width)"),
    r"model.py:3 needs the package no_such_package, .* --python": (
        "import torch\n",
        "import torch; import no_such_package as ops\n",
    ),
    r"raised ZeroDivisionError: division by zero, at .*model.py:\d+ \(`self.heads = 1 / 0`\)": (
        "self.heads = heads",
        "self.heads = 1 / 0",
    ),
    "the class has no place for blocks.2.weight": ("nn.LayerNorm(d_model))", "nn.Identity())"),
    r"not valid Python at line \d+": ("        self.heads = heads", "  self.heads = heads"),
}


@pytest.mark.parametrize("seen", FAULTS)
def test_a_refusal_says_what_was_seen_and_comes_before_any_question(seen, trained, tmp_path):
    code = WITH_DEFAULTS.replace(*FAULTS[seen])
    code = code.replace("self.ln1(x)", "self.ln1(x + self.noise)" if "noise" in code else "self.ln1(x)")
    code = code.replace("self.ln2(x)", "ops.mix(self.ln2(x))" if "ops" in code else "self.ln2(x)")
    with pytest.raises(ModelError, match=seen):
        through_source(tmp_path, trained, code)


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
        ("act=nn.GELU", "act()", "act=nn.ReLU"),
        ("kind='soft'", "nn.GELU() if kind == 'soft' else nn.ReLU()", "kind=hard"),
    ],
)
def test_a_class_or_a_string_is_given_by_name(default, use, answer, trained, tmp_path):
    code = WITH_DEFAULTS.replace("seq_len=128", f"seq_len=128, {default}").replace(
        "        self.head =", f"        for i in (0, 1): self.blocks[i].mlp[1] = {use}\n        self.head ="
    )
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


MIXER = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.a = nn.Embedding(cfg["v"], cfg["w"], dtype=cfg["dtype"])
        sizes = cfg["w"], int(cfg["ratio"] * cfg["w"])
        self.b = nn.ModuleList(nn.Linear(*sizes, bias=cfg["shifted"]) for _ in range(cfg["n"]))
        self.c = nn.ModuleList(nn.Linear(*sizes[::-1], bias=False) for _ in range(cfg["n"]))
        self.gain = cfg["scaling"]["gain"] if "scaling" in cfg else 1.0

    def forward(self, ids):
        x = self.a(ids)
        for b, c in zip(self.b, self.c):
            x = x + self.gain * c(b(x).tanh())
        return x.to(self.cfg["dtype"]) @ self.a.weight.T
"""
MIXER_CONFIG = {"v": 11, "w": 8, "ratio": 2.5, "shifted": True, "n": 3, "dtype": torch.float32}


def test_sizes_are_found_whatever_the_tensors_and_the_settings_are_called(tmp_path):
    theirs = defined(MIXER, "Net")(MIXER_CONFIG)
    stale = {"v": 50_000, "w": 4096, "ratio": 4.0, "shifted": False, "n": 12}
    code = MIXER.replace(' if "scaling" in cfg else 1.0', "").replace('cfg["scaling"]["gain"]', "1.0")
    assert_same_model(through_source(tmp_path, theirs, f"{code}\nBIG = {stale}", context=8), theirs)


@pytest.mark.parametrize("more", [{}, {"scaling": {"gain": 0.5}}])
def test_a_stored_config_keeps_its_nested_dicts_and_what_it_lacks(more, tmp_path):
    config = MIXER_CONFIG | {"n_layers": 3, "dim": 8, "seq_len": 8} | more
    theirs = defined(MIXER, "Net")(config)
    (tmp_path / "model.py").write_text(MIXER)
    saved = {"model": theirs.state_dict(), "config": config | {"dtype": torch.bfloat16}}
    assert_same_model(imported(tmp_path, saved, source=tmp_path / "model.py"), theirs)


def test_all_that_is_unknown_is_asked_at_once(tmp_path):
    code = BLOCK + gpt("cfg", 9, 32, "cfg['n_heads']", 16, "logits * cfg_gain")
    code = code.replace("nn.Embedding(16, 32)", "(lambda positions: 0)").replace("cfg_gain", "self.gain")
    code = code.replace("        self.head =", "        self.gain = cfg['gain']\n        self.head =")
    theirs = defined(code)({"n_heads": 4, "gain": 3})
    with pytest.raises(ModelError) as asked:
        through_source(tmp_path, theirs, code, tokenizer=None)
    for question in ("--context N", "--heads N", "--set gain=VALUE", "--chars TRAINING_TEXT"):
        assert question in str(asked.value)
    assert_same_model(through_source(tmp_path, theirs, code, context=20, heads=4, set=["gain=3"]), theirs)


SINUSOIDS = WITH_DEFAULTS.replace(
    "self.tok, self.pos = nn.Embedding(vocab_size, d_model), nn.Embedding(seq_len, d_model)",
    "self.tok = nn.Embedding(vocab_size, d_model)\n        self.register_buffer("
    "'waves', (torch.arange(seq_len)[:, None] * torch.linspace(0, 1, d_model)).sin())",
).replace("self.pos(torch.arange(idx.shape[1]))", "self.waves[: idx.shape[1]]")


def test_a_long_table_of_sinusoids_is_no_context(tmp_path):
    code = SINUSOIDS.replace("seq_len=128", "seq_len=5000")
    theirs = defined(code)(9)
    with pytest.raises(ModelError, match=r"\n  --context N\n"):
        through_source(tmp_path, theirs, code)
    assert through_source(tmp_path, theirs, code, context=35).graph.context == 35


def test_a_stated_context_outranks_a_stored_one_and_is_never_shortened(trained, tmp_path):
    (tmp_path / "model.py").write_text(WITH_DEFAULTS)
    saved, source = {"model": trained.state_dict(), "heads": 8, "block_size": 12}, tmp_path / "model.py"
    assert imported(tmp_path, saved, source=source).graph.context == 12
    assert imported(tmp_path, saved, source=source, context=14).graph.context == 14
    with pytest.raises(ModelError, match="positions for 16 tokens, and 100"):
        imported(tmp_path, saved, source=source, context=100)


def test_a_bare_parameter_of_positions_shows_the_context(tmp_path):
    code = SINUSOIDS.replace("self.register_buffer('waves', ", "self.waves = nn.Parameter(").replace(
        "seq_len)", "12)"
    )
    assert through_source(tmp_path, defined(code)(9), code).graph.context == 12


def test_a_vocabulary_that_the_class_pads_and_cuts_back_has_the_tokenizers_size(tmp_path):
    code = BLOCK + gpt("vocab_size", "-(-vocab_size // 64) * 64", 32, 4, 16, "logits[..., : self.size]")
    code = code.replace("        self.head =", "        self.size = vocab_size\n        self.head =")
    theirs = defined(code)(len(CHARS))
    (tmp_path / "chars.json").write_text(json.dumps(CHARS))
    assert through_source(tmp_path, theirs, code, tokenizer=tmp_path / "chars.json").graph.vocab_size == len(
        CHARS
    )
    with pytest.raises(ModelError, match="--set vocab_size=VALUE"):
        through_source(tmp_path, theirs, code)


def test_a_flag_that_the_class_has_no_setting_for_draws_a_warning(trained, tmp_path, said):
    assert_same_model(through_source(tmp_path, trained, WITH_DEFAULTS, heads=8, norm="layernorm"), trained)
    assert "--norm has no effect" in said.text


GROUPED = """
import torch
from torch import nn
from torch.nn import functional as F

class GPT(nn.Module):
    def __init__(self, vocab_size, width=512, heads=8, kv_heads=4):
        super().__init__()
        size = self.size = width // heads
        self.tokens, self.norm = nn.Embedding(vocab_size, width), nn.RMSNorm(size)
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * kv_heads * size)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids):
        x = self.tokens(ids)
        parts = self.q(x), *self.kv(x).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(self.norm(q), k, v, is_causal=True, enable_gqa=True)
        return self.head(x + y.transpose(1, 2).flatten(2))
"""


def test_heads_and_their_groups_change_together_to_fit_a_norm(tmp_path):
    theirs = defined(GROUPED)(9, 64, 4, 2)
    assert_same_model(through_source(tmp_path, theirs, GROUPED, context=8), theirs)
