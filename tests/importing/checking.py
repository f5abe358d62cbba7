"""Saves an author's model as they would, and compares what we make of it with their own logits."""

import torch
from safetensors.torch import save_file

from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model
from tests.importing.homemade import CONTEXT, VOCABULARY
from tests.support.models import logits


def random_ids(seed, size=VOCABULARY, length=CONTEXT):
    return torch.randint(size, (2, length), generator=torch.Generator().manual_seed(seed))


def save_reference(folder, theirs, ids=None, dtype=torch.float32):
    ids = random_ids(0) if ids is None else ids
    save_file({"input_ids": ids, "logits": theirs(ids).detach().to(dtype)}, folder / "reference.safetensors")
    return folder / "reference.safetensors"


def imported(folder, saved, **settings):
    torch.save(saved, folder / "ckpt.pt")
    return load_model(folder / "ckpt.pt", ImportSettings(**{"tokenizer": "none"} | settings))


def assert_same_model(ours, theirs):
    """On input that the import has not seen."""
    ids = random_ids(1, ours.graph.vocab_size, ours.graph.context)
    wanted = theirs(ids).detach()
    assert (logits(ours, ids, torch.float64) - wanted).abs().max() < 2e-5 * max(1, wanted.std())


def through_source(folder, model, code, name="model.py", **settings):
    (folder / name).write_text(code, encoding="utf-8")
    return imported(folder, model.state_dict(), **{"source": folder / name} | settings)
