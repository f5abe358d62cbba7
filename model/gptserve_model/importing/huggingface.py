"""Hugging Face folders and hub names."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gptserve_model.checkpoint import read_safetensors
from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError
from gptserve_model.files import read_json, read_text
from gptserve_model.importing.huggingface_config import read_config
from gptserve_model.model import Model
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.weights import Weights, weight_shapes

log = logging.getLogger(__name__)

# Our name for a module, and theirs. Several of theirs are joined by rows.
GPT2_MODULES = {
    "embedding": ["wte"],
    "positions": ["wpe"],
    "attention_norm": ["ln_1"],
    "qkv": ["attn.c_attn"],
    "attention_out": ["attn.c_proj"],
    "mlp_norm": ["ln_2"],
    "mlp_in": ["mlp.c_fc"],
    "mlp_out": ["mlp.c_proj"],
    "final_norm": ["ln_f"],
    "head": ["lm_head"],
}
LLAMA_MODULES = {
    "embedding": ["embed_tokens"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp_in": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_out": ["mlp.down_proj"],
    "final_norm": ["norm"],
    "head": ["lm_head"],
}
BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
TEMPLATE_FILE = "chat_template.jinja"
OTHER_TOKENIZER_FILES = ["vocab.json", "tokenizer.model"]


def download(name: str) -> Path:
    """The cached folder of a hub model. The weights are fetched only if the config is one we can run."""
    read_config(_read_json(download_file(name, "config.json")))
    files = ["*config.json", "tokenizer.json", TEMPLATE_FILE, "model*.safetensors*", *OTHER_TOKENIZER_FILES]
    with _hub(name) as hub:
        return Path(hub.snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"]))


def download_file(name: str, file: str) -> Path:
    with _hub(name) as hub:
        return Path(hub.hf_hub_download(name, file))


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    import huggingface_hub  # slow to import, and seldom needed

    try:
        yield huggingface_hub
    except Exception as error:  # the hub's own errors, and its HTTP client's
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{name} is no file or folder, and the Hugging Face hub did not supply it: {reason}"
        ) from None


def load_folder(folder: Path, name: str) -> Model:
    if not (folder / "config.json").is_file():
        raise ModelError("the folder has no config.json; give a checkpoint file or a Hugging Face folder")
    options = _read_json(folder / "config.json")
    config, theirs = read_config(options), _read_tensors(folder)
    if config.tied and "lm_head.weight" in theirs:
        embedding = theirs.get("wte.weight", theirs.get("embed_tokens.weight"))
        if embedding is not None and torch.equal(embedding, theirs["lm_head.weight"]):
            del theirs["lm_head.weight"]
        else:  # as in transformers, a head that was saved with values of its own is used
            config = config.model_copy(update={"tied": False})
    weights = {ours: _take(theirs, ours, options["model_type"] == "gpt2") for ours in weight_shapes(config)}
    unused = {key: tensor for key, tensor in theirs.items() if not BUFFERS.fullmatch(key)}
    defaults = _read_defaults(folder, options, config.vocab_size)
    return Model(name, config, weights | unused, _read_tokenizer(folder), defaults)  # refuses the unused


def read_tokenizer(name: str) -> tuple[Tokenizer, GenerationDefaults]:
    """The tokenizer, special tokens and chat template of a folder or hub name, which need have no weights."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        with _hub(name) as hub:
            files = ["*config.json", "tokenizer.json", TEMPLATE_FILE]
            folder = Path(hub.snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"]))
    if not (folder / "tokenizer.json").is_file() or not (tokenizer := _read_tokenizer(folder)):
        raise ModelError(f"{name} has no tokenizer")
    options = _read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return tokenizer, _read_defaults(folder, options, max(tokenizer.ids) + 1)


def their_names(ours: str, gpt2: bool) -> list[str]:
    """The tensors that make up one of ours, without the prefix of their base model."""
    *layer, module, kind = ours.split(".")
    prefix = f"{'h' if gpt2 else 'layers'}.{layer[1]}." if layer else ""
    return [f"{prefix}{part}.{kind}" for part in (GPT2_MODULES if gpt2 else LLAMA_MODULES)[module]]


def _take(theirs: Weights, ours: str, gpt2: bool) -> torch.Tensor:
    """Remove from `theirs` the tensors that make up ours."""
    names, layer = their_names(ours, gpt2), ours.startswith("layers.")
    if missing := [name for name in names if name not in theirs]:
        raise ModelError(f"tensor {missing[0]!r} is missing")
    parts = [theirs.pop(name) for name in names]
    tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
    return tensor.t() if gpt2 and layer else tensor  # GPT-2's layers are [inputs, outputs]


def _read_tensors(folder: Path) -> Weights:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = ["model.safetensors"]
    elif index.exists():
        files = sorted(set(_read_json(index).get("weight_map", {}).values()))
    else:
        raise ModelError("there is no model.safetensors; save the model again with a current transformers")
    return {
        re.sub(r"^(transformer|model)\.", "", name): tensor
        for file in files
        for name, tensor in read_safetensors(folder / file)[0].items()
    }


def _read_tokenizer(folder: Path) -> Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        return Tokenizer(json.dumps(_read_json(folder / "tokenizer.json")))
    if any((folder / file).exists() for file in OTHER_TOKENIZER_FILES):
        raise ModelError(
            "there is no tokenizer.json; write one with "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    log.warning("The model has no tokenizer, so prompts and answers are token ids.")
    return None


def _read_defaults(folder: Path, options: dict[str, Any], vocab_size: int) -> GenerationDefaults:
    path = folder / "generation_config.json"
    generation = _read_json(path) if path.exists() else {}

    def ids(key: str) -> list[int]:
        value: Any = options.get(key) if generation.get(key) is None else generation[key]
        # A small model made from GPT2Config keeps the default 50256, which it can never produce.
        return [id_ for id_ in (value if isinstance(value, list) else [value]) if id_ in range(vocab_size)]

    bos_id = next(iter(ids("bos_token_id")), None)
    return GenerationDefaults(
        bos_id=bos_id, eos_ids=tuple(ids("eos_token_id")), on_context_full="stop", **_read_chat(folder)
    )


def _read_chat(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    settings = _read_json(path) if path.exists() else {}
    template = settings.get("chat_template")
    if (folder / TEMPLATE_FILE).exists():
        template = read_text(folder / TEMPLATE_FILE)
    elif isinstance(template, list):  # several, by name
        template = next((one.get("template") for one in template if one.get("name") == "default"), None)
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()
    }
    chat_tokens = {name: token for name, token in tokens.items() if isinstance(token, str)}
    return {"chat_template": template, "chat_tokens": chat_tokens} if isinstance(template, str) else {}


def _read_json(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise ModelError(f"{path.name} does not hold a JSON object")
    return value
