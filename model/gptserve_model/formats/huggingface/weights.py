"""Weights between Hugging Face's files, transformers' modules and our own layout."""

import math
import pickle
import re
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import transformers

from gptserve_model.config import ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import read_safetensors, refuse_placeholder
from gptserve_model.formats.huggingface.config import FAMILIES
from gptserve_model.weights import PRECISIONS, Weights, weight_shapes

# One of transformers' models. Its own annotations leave out nearly all that is used here.
TheirModel = Any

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
BASE_MODEL_PREFIX = re.compile(r"^(transformer|model)\.")
BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
# transformers allocates whatever is missing before it reports it. Up to this many times the stored size,
# that is affordable, and its report names the tensor.
MOST_NEEDED_PER_STORED = 3


def their_names(ours: str, gpt2: bool) -> list[str]:
    """The tensors that make up one of ours, without the prefix of their base model."""
    *layer, module, kind = ours.split(".")
    prefix = f"{'h' if gpt2 else 'layers'}.{layer[1]}." if layer else ""
    return [f"{prefix}{part}.{kind}" for part in (GPT2_MODULES if gpt2 else LLAMA_MODULES)[module]]


def read_tensors(files: list[Path]) -> Weights:
    """Read the files without mapping them, since a mapped file that is saved again would end the process."""
    tensors: Weights = {}
    for file in files:
        tensors |= (
            read_safetensors(file, mapped=False)[0] if file.suffix == ".safetensors" else _unpickle(file)
        )
    return tensors


def _unpickle(file: Path) -> Weights:
    refuse_placeholder(file)
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{file.name} holds more than weights, or is damaged; no code in it is run"
        ) from None
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise ModelError(f"{file.name} is cut short or is not a PyTorch file ({error})") from None
    if not isinstance(tensors, dict):
        raise ModelError(f"{file.name} does not hold a state dict")
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


def build_module(theirs: transformers.PreTrainedConfig, config: ModelConfig, tensors: Weights) -> TheirModel:
    """transformers' model, with every weight from `tensors`.

    It is given tensors and never the folder, where it would also look for adapters and code.
    """
    needed = sum(math.prod(shape) for shape in weight_shapes(config).values())
    stored = sum(tensor.numel() for tensor in tensors.values())
    if needed > MOST_NEEDED_PER_STORED * stored:
        raise ModelError(f"config.json calls for {needed:,} parameters, but the weights hold {stored:,}")
    precisions = {t.dtype for name, t in tensors.items() if t.dtype in PRECISIONS and not BUFFERS.match(name)}
    model_class: type[TheirModel] = getattr(transformers, FAMILIES[theirs.model_type])
    module, report = model_class.from_pretrained(
        None,
        config=theirs,
        state_dict=tensors,
        dtype=reduce(torch.promote_types, precisions or {torch.float32}),
        attn_implementation="sdpa",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers goes on with random values in place of these.
    unexpected = sorted(name for name in report["unexpected_keys"] if not BUFFERS.fullmatch(name))
    if missing := [name for name in module.state_dict() if name in report["missing_keys"]]:
        hint = f"; the weights have names such as {unexpected[0]!r}" if unexpected else ""
        raise ModelError(f"tensor {missing[0]!r} is missing{hint}")
    if mismatched := report["mismatched_keys"]:
        name, found, wanted = min(mismatched)
        raise ModelError(f"tensor {name!r} is {tuple(found)}, but config.json needs {tuple(wanted)}")
    # A head for another task does no harm, but a further layer or bias means that the config is wrong.
    parts = {_unprefixed(name).partition(".")[0] for name in module.state_dict()}
    for name in unexpected:
        if _unprefixed(name).partition(".")[0] in parts:
            raise ModelError(f"tensor {name!r} has no place in the model that config.json describes")
    return module


def precisions_of(tensors: Weights) -> dict[str, torch.dtype]:
    return {_unprefixed(name): tensor.dtype for name, tensor in tensors.items()}


def take_weights(
    module: TheirModel, config: ModelConfig, stored: dict[str, torch.dtype]
) -> tuple[ModelConfig, Weights]:
    """Empties `module` into our layout, so that the model is never held twice."""
    gpt2, embedding = module.config.model_type == "gpt2", module.get_input_embeddings().weight
    # An adapter may have added tokens, and a head that was saved or trained apart is no longer tied.
    tied = config.tied and torch.equal(embedding, module.get_output_embeddings().weight)
    config = config.model_copy(update={"tied": tied, "vocab_size": len(embedding)})
    theirs: Weights = {_unprefixed(name): tensor for name, tensor in module.state_dict().items()}
    module.to("meta")

    def take(name: str) -> torch.Tensor:
        """In its stored precision, unless that would round an adapter's change."""
        tensor = theirs.pop(name)
        as_stored = tensor.to(stored.get(name, tensor.dtype))
        return as_stored if as_stored is tensor or torch.equal(as_stored.to(tensor.dtype), tensor) else tensor

    weights = {}
    for ours in weight_shapes(config):
        tensor = torch.cat([take(name) for name in their_names(ours, gpt2)])
        # GPT-2's layers are [inputs, outputs].
        weights[ours] = (
            tensor.t().contiguous() if gpt2 and ours.startswith("layers.") else tensor.contiguous()
        )
    return config, weights


def _unprefixed(name: str) -> str:
    return BASE_MODEL_PREFIX.sub("", name)
