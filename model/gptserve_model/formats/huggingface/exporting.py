"""Writes a model as a Hugging Face folder."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gptserve_model.config import ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import write_safetensors
from gptserve_model.formats.huggingface.config import ACTIVATIONS, FAMILIES, convert_config, parse_config
from gptserve_model.formats.huggingface.weights import their_names
from gptserve_model.model import Model
from gptserve_model.weights import Weights, weight_shapes


def export_folder(model: Model, folder: Path) -> None:
    """Write the model into `folder`, where it appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ModelError(
            f"{folder.absolute()} exists and is not an empty folder; "
            "give --out the name of a new folder, which is then made"
        )
    options = _options(model.config)
    config = convert_config(parse_config(options))
    for name, ours in model.config:
        absent_bias = name.endswith("_bias") and not ours  # zeros will do
        if ours != getattr(config, name) and not absent_bias:
            raise ModelError(
                f"{model.name} has {name} = {ours!r:.60}, which transformers' {options['model_type']} lacks"
            )

    defaults, dtype = model.defaults, model.weights["embedding.weight"].dtype
    ends = {"bos_token_id": defaults.bos_id, "eos_token_id": list(defaults.eos_ids) or None}
    if len(defaults.eos_ids) == 1:
        ends["eos_token_id"] = defaults.eos_ids[0]
    about = {"architectures": [FAMILIES[options["model_type"]]], "dtype": str(dtype).removeprefix("torch.")}
    files: dict[str, Any] = {"config.json": options | about | ends, "generation_config.json": ends}
    if model.tokenizer:
        files["tokenizer.json"] = json.loads(model.tokenizer.definition)
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": config.context,
        }
        for name, id_ in (("bos_token", defaults.bos_id), ("eos_token", next(iter(defaults.eos_ids), None))):
            files["tokenizer_config.json"][name] = None if id_ is None else model.tokenizer.label(id_)
        if defaults.chat_template:
            files["tokenizer_config.json"] |= {
                "chat_template": defaults.chat_template,
                **defaults.chat_tokens,
            }

    with _filling(folder) as partial:
        for name, content in files.items():
            (partial / name).write_text(json.dumps(content, indent=2), encoding="ascii")
        write_safetensors(partial / "model.safetensors", _tensors(model, config, dtype), {"format": "pt"})


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files become those of `folder` if the block ends well."""
    # A folder that exists is filled and not replaced, because it may be the shell's own or a mount.
    exists = folder.exists()
    home = folder if exists else folder.resolve().parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
        partial = Path(scratch, "model")
        partial.mkdir()
        yield partial
        if not exists:
            partial.rename(folder)
            return
        # Readers know a model by its config.json, so that comes last.
        for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
            file.rename(folder / file.name)


def _options(config: ModelConfig) -> dict[str, Any]:
    activation = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
    common = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tied}
    if config.positions != "rotary":
        return common | {
            "model_type": "gpt2",
            "n_positions": config.context,
            "n_embd": config.width,
            "n_layer": config.layers,
            "n_head": config.heads,
            "n_inner": config.mlp_width,
            "activation_function": activation,
            "layer_norm_epsilon": config.norm_eps,
        }
    return common | {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.mlp_width,
        "hidden_act": activation,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rotary_base,
        "attention_bias": config.qkv_bias or config.attention_out_bias,
        "mlp_bias": config.mlp_bias and not config.qk_norm,
    }


def _tensors(model: Model, config: ModelConfig, dtype: torch.dtype) -> Weights:
    gpt2, tensors = config.positions != "rotary", {}
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for ours, shape in weight_shapes(config).items():
        tensor, names = model.weights.get(ours, torch.zeros(shape, dtype=dtype)), their_names(ours, gpt2)
        parts = tensor.split([queries, keys, keys]) if len(names) == 3 else tensor.chunk(len(names))
        prefix = "" if ours.startswith("head.") else "transformer." if gpt2 else "model."
        for name, part in zip(names, parts, strict=True):
            tensors[prefix + name] = part.t() if gpt2 and ours.startswith("layers.") else part
    return tensors
