"""Which of the user's statements are run, and where their modules and packages are found."""

import sys
import venv

import pytest
import torch

from gptserve_model.errors import ModelError
from tests.importing.checking import assert_same_model, imported, through_source
from tests.importing.source.authors import ARGUMENTS, BLOCK, CHARS, WITH_DEFAULTS, gpt, trained

LOADER = f"""
def load(path, heads=8):
    model = GPT({len(CHARS)}, 32, heads, 16).to("cuda")
    model.load_state_dict(torch.load(path))
    return model
"""


def through_function(folder, code, **settings):
    return through_source(folder, trained(), code, source=f"{folder / 'model.py'}:load", **settings)


def test_a_function_gives_the_loaded_module_and_nothing_is_unproven(tmp_path, said):
    assert_same_model(through_function(tmp_path, WITH_DEFAULTS + LOADER), trained())
    assert "ckpt.pt matches your own class over 16 tokens, its whole context" in said.text


@pytest.mark.parametrize("default", ["heads=2", "other=0"])
def test_set_gives_a_function_an_argument_or_a_constant(default, tmp_path):
    code = "heads = 2\n" * ("other" in default) + WITH_DEFAULTS + LOADER.replace("heads=8", default)
    assert_same_model(through_function(tmp_path, code, set=["heads=8"]), trained())
    with pytest.raises(ModelError, match="--set haeds"):
        through_function(tmp_path, code, set=["haeds=8"])


def test_a_function_in_a_script_gets_what_it_reads_and_the_training_does_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input.txt").write_text("".join(CHARS))
    script = f"""
with open("input.txt") as file:
    text = file.read()
vocab_size = len(set(text))
sizes = {{"heads": 2}}
sizes.update(heads=8)
unread = open("missing.txt").read()
{WITH_DEFAULTS}
model = GPT(vocab_size, 32, sizes["heads"], 16)
for step in range(10**9):
    model(torch.zeros(1, 4, dtype=int)).sum().backward()
torch.save(model.state_dict(), "ckpt.pt")

def load(path):
    model.load_state_dict(torch.load(path))
    return model, text
"""
    assert_same_model(through_function(tmp_path, script), trained())


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        ("return torch.load(path)", "must return the loaded nn.Module, and returned a OrderedDict"),
        ("return GPT(width)", r"NameError.* at .*model.py:\d+ \(`return GPT\(width\)`\)"),
        ("import no_such_package", "needs the package no_such_package"),
    ],
)
def test_a_function_that_fails_is_named_with_its_line(body, seen, tmp_path):
    with pytest.raises(ModelError, match=seen):
        through_function(tmp_path, f"{WITH_DEFAULTS}\ndef load(path):\n    {body}")


def test_a_function_may_unpickle_a_module_that_its_script_saved_whole(tmp_path, monkeypatch):
    main = sys.modules["__main__"]
    with monkeypatch.context() as patches:
        scope = {"__name__": "__main__"}
        exec(WITH_DEFAULTS, scope)
        for name in ("GPT", "Block"):
            patches.setattr(main, name, scope[name], raising=False)
        theirs = scope["GPT"](9, 32, 8, 16)
        torch.save(theirs, tmp_path / "whole.pt")
    code = (
        WITH_DEFAULTS
        + f"def load(path):\n    return torch.load({str(tmp_path / 'whole.pt')!r}, weights_only=False)"
    )
    assert_same_model(through_function(tmp_path, code), theirs)
    assert not hasattr(main, "GPT")


@pytest.mark.parametrize("has_init", [False, True])
def test_a_package_under_src(has_init, tmp_path):
    package = tmp_path / "src" / "mine"
    (package / "models").mkdir(parents=True)
    (package / "layers.py").write_text(BLOCK)
    for folder in (package, package / "models") if has_init else ():
        (folder / "__init__.py").write_text("import no_such_package")
    imports = f"import torch\nfrom torch import nn\nfrom {'..' if has_init else 'mine.'}layers import Block\n"
    ours = through_source(tmp_path, trained(), imports + gpt(*ARGUMENTS), "src/mine/models/gpt.py", heads=8)
    assert_same_model(ours, trained())
    assert "mine" not in sys.modules


def test_a_computed_global_and_the_fallback_of_a_failed_import_are_run_when_read(tmp_path):
    code = WITH_DEFAULTS.replace("nn.ReLU()", "ACTIVATIONS[KIND]") + (
        "ACTIVATIONS = {'a': nn.ReLU(), 'b': nn.GELU()}\n"
        "try:\n    import no_such_package\n    KIND = 'b'\nexcept ImportError:\n    KIND = 'a'\n"
    )
    assert_same_model(through_source(tmp_path, trained(), code, heads=8), trained())


@pytest.mark.usefixtures("real_worker")
@pytest.mark.slow
def test_another_pythons_packages_are_used_in_the_worker_alone(tmp_path, said):
    venv.create(tmp_path / "env", symlinks=sys.platform != "win32")
    (next((tmp_path / "env").rglob("site-packages")) / "their_layers.py").write_text(BLOCK)
    code = "from their_layers import *\n" + gpt(*ARGUMENTS)
    assert_same_model(through_source(tmp_path, trained(), code, heads=8, python=tmp_path / "env"), trained())
    assert "matches your own class" in said.text
    assert "their_layers" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({"source": "nowhere.py"}, "--source nowhere.py: there is no such file"),
        ({"source": "model.py:Other"}, "defines no class or function Other"),
        ({"source": "model.py:other"}, "defines no class or function other"),
        ({"source": "model.py", "python": "nowhere"}, "--python nowhere is not a Python"),
        ({"python": "nowhere"}, "--python is for the code in --source"),
    ],
)
def test_a_mistaken_option_is_named(settings, seen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(WITH_DEFAULTS)
    with pytest.raises(ModelError, match=seen):
        imported(tmp_path, trained().state_dict(), **settings)
