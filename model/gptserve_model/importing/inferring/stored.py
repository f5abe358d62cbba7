"""What a checkpoint says about itself: its own settings, and whether nanoGPT wrote it."""

from pathlib import Path
from typing import Any

from gptserve_model.formats.huggingface.usual_classes import ACTIVATIONS
from gptserve_model.formats.torch_files import Saved
from gptserve_model.importing.inferring.names import meaning

NANOGPT_SETTINGS = ("n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size")
# What nanoGPT's model.py does, unless the user has changed it.
NANOGPT_ANSWERS = {
    "activation": "gelu",
    "norm": "layernorm",
    "norm_placement": "pre",
    "norm_eps": 1e-5,
    "attention_scale": "head",
    "embedding_scale": 1.0,
    "qkv_order": "qkv",
    "qkv_layout": "stacked",
}


def is_nanogpt(saved: Saved) -> bool:
    stored = all(f"model_args.{name}" in saved.extras for name in NANOGPT_SETTINGS)
    return stored and {"transformer.h.0.attn.c_attn.weight", "transformer.wpe.weight"} <= saved.tensors.keys()


def stored_facts(saved: Saved) -> dict[str, Any]:
    """What the checkpoint's own settings say. Two settings that disagree say nothing."""
    found: dict[str, set[Any]] = {}
    for name, value in saved.settings().items():
        quantity = meaning(name)
        if quantity == "activation" and str(value).lower() in ACTIVATIONS:
            found.setdefault(quantity, set()).add(ACTIVATIONS[value.lower()])
        elif quantity in ("heads", "context") and type(value) is int and value > 0:
            found.setdefault(quantity, set()).add(value)
        elif quantity in ("norm_eps", "rotary_base") and type(value) in (int, float) and value > 0:
            found.setdefault(quantity, set()).add(float(value))
    return {quantity: values.pop() for quantity, values in found.items() if len(values) == 1}


def nanogpt_vocabulary(path: Path, saved: Saved) -> Path | None:
    """Where nanoGPT keeps a dataset's vocabulary."""
    dataset = Path("data", Path(str(saved.extras.get("config.dataset"))).name, "meta.pkl")
    places = [path.resolve().parent.parent / dataset, dataset, path.with_name("meta.pkl")]
    return next((place for place in places if place.is_file()), None)
