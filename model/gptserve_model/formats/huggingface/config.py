"""A config.json as transformers reads it, without whatever could make it run code or exhaust memory."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gptserve_model.config import POSITION_TABLE_LIMIT, SIZE_LIMITS
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.folder import CONFIG

log = logging.getLogger(__name__)

# The spellings of each size. transformers builds lists of some of these as it reads them.
SIZES = {
    "vocab_size": re.compile(r"vocab_size"),
    "context": re.compile(r"max_position_embeddings|n_positions|max_seq_len|max_target_positions"),
    "width": re.compile(r"hidden_size|n_embd|d_model"),
    "layers": re.compile(r"(n|num|num_hidden|decoder)_layers?"),
    "heads": re.compile(r"(n|num_attention|decoder_attention)_heads?"),
    "kv_heads": re.compile(r"num_key_value_heads"),
    "head_size": re.compile(r"head_dim"),
    "mlp_width": re.compile(r"intermediate_size|n_inner|ffn_dim|(n|num)_(\w+_)?experts"),
}
NEVER_ZERO = ("vocab_size", "width", "heads")  # Some families give 0 or -1 for another that they do not use.
UNSUPPORTED = {
    "quantization_config": "quantised weights",
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "an encoder",
}
# These cannot change the logits, and transformers never sees them. Those of the first line can name code
# for it to fetch and run. Those of the others could make it fail, or build something large, for nothing.
WITHHELD = re.compile(
    r"""
      _.* | auto_map | .*implementation.* | use_.*kernels | kernel_config | fusion_config
    | configuration_files | transformers_weights | output_(attentions|hidden_states|router_logits)
    | return_dict | (torch_)?dtype | id2label | label2id | num_labels | problem_type
    """,
    re.VERBOSE,
)


def parse_config(settings: dict[str, Any]) -> PreTrainedConfig:
    """transformers' reading of a config.json: its defaults filled in, and older spellings translated."""
    _check_family(settings)
    for name, feature in UNSUPPORTED.items():
        if settings.get(name):
            raise ModelError(
                f"{CONFIG} sets {name} = {settings[name]!r:.80}, "
                f"which gptserve does not implement ({feature})"
            )
    with tempfile.TemporaryDirectory() as folder:  # Only in a folder are all the older spellings known.
        Path(folder, CONFIG).write_text(json.dumps(_screened(settings)), encoding="ascii")
        try:
            config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # Its validators raise many kinds.
            raise ModelError(f"{CONFIG} is not valid: {' '.join(str(error).split()):.400}") from None
    config.name_or_path = ""
    return config


def stated_context(config: PreTrainedConfig) -> int | None:
    """The context, under any of its names. A model with no table of positions may state none."""
    text = config.get_text_config(decoder=True)
    names = [*SIZES["context"].pattern.split("|"), "seq_length"]
    lengths = (getattr(text, name, None) for name in names)
    context = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    settings = text.to_dict()
    head_size = settings.get("head_dim") if settings.get("rope_parameters") else None
    if context and isinstance(head_size, int) and context * head_size > POSITION_TABLE_LIMIT:
        raise ModelError(
            f"a context of {context:,} is too long; this model's can be "
            f"{POSITION_TABLE_LIMIT // head_size:,} at most, so lower it in {CONFIG}"
        )
    return context


def rotation_switch(config: PreTrainedConfig) -> int | None:
    """The length beyond which LongRoPE turns every position by other angles, if it does.

    Dynamic NTK scaling has no such length, because it begins only beyond the context.
    """
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    lengths = [
        kind["original_max_position_embeddings"]
        for kind in (rope, *rope.values())  # Each kind of layer may have its own.
        if isinstance(kind, dict)
        and any(kind.get(f"short_{name}") != kind.get(f"long_{name}") for name in ("factor", "mscale"))
    ]
    return min(lengths, default=None)


def _check_family(settings: dict[str, Any]) -> None:
    """As in transformers, its own class stands in for code of the same name that a folder brings."""
    family, auto_map = settings.get("model_type"), settings.get("auto_map")
    built_in = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family) if isinstance(family, str) else None
    if auto_map:
        named = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None
        own = str(named).rpartition(".")[2].lower()
        if not built_in or own not in (built_in.lower(), f"{family}forcausallm"):
            raise ModelError(
                f"{CONFIG} sets auto_map = {auto_map!r:.80}, and a model's own code is never run. "
                "If you trust it, load the model in Python and give it to gptserve.save or gptserve.serve"
            )
        log.warning("The code that auto_map names is not run. transformers' %s is used instead.", built_in)
    if not built_in:
        raise ModelError(
            f"{CONFIG} sets model_type = {family!r:.80}, "
            f"which is no causal language model of transformers {transformers.__version__}"
        )


def _screened(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy without what is withheld, at any depth. Raises `ModelError` for an absurd size."""
    screened = {}
    for name, value in settings.items():
        if not WITHHELD.fullmatch(name):
            _check_size(name, value)
            screened[name] = _screened(value) if isinstance(value, dict) else value
    padding, rows = screened.get("pad_token_id"), screened.get("vocab_size")
    if isinstance(padding, int) and isinstance(rows, int) and padding >= rows:
        screened["pad_token_id"] = None  # torch would refuse to build the embedding.
    return screened


def _check_size(name: str, size: Any) -> None:
    kind = next((kind for kind, spellings in SIZES.items() if spellings.fullmatch(name)), None)
    if not kind or not isinstance(size, int | float):
        return
    if size > SIZE_LIMITS[kind] or (size < 1 and kind in NEVER_ZERO):
        raise ModelError(f"{CONFIG} sets {name} = {size}; it must be from 1 to {SIZE_LIMITS[kind]:,}")
