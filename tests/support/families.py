"""A tiny random model of any causal family of transformers, made by shrinking the family's default config."""

import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ALL_FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB_SIZE, CONTEXT, LAYERS = 120, 48, 4
# The first pattern that matches a setting's name gives its value. Windows are shorter than the context.
SMALL = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": CONTEXT,
    r"model_max_length|seq_length": CONTEXT,
    r"original_max_position_embeddings|floor_scale|log_scaling_n_floor": 16,
    r".*(window|window_size|window_len)|attention_chunk_size|local_attention|index_topk": 10,
    r"indexer_budget": 16,
    r".*chunk_(size|length)|block_size|rel_extent": 8,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|num_blocks": LAYERS,
    r"depth|conf_num_hidden_layers|num_global_layers|n_(input|output|recurrent)_layers": 1,
    r"num_kv_shared_layers|num_layers_per_stack|n_layers_per_attn_res_block|(attn|expert)_layer_period": 2,
    r"first_k_dense_replace|num_dense_layers|(attn|expert)_layer_offset": 1,
    r".*(key_value|kv|key)_heads|num_query_groups|kv_n_heads|n_groups?|num_expert_group|o_groups": 2,
    r"topk_group": 1,
    r"d_head|dim_head": 8,
    r".*heads?": 4,
    r"qk_head_dim": 16,
    r"rotary_dim": 4,
    r".*head_?(dim|size)|d_kv|kv_channels|query_pre_attn_scalar": 8,
    r".*experts_per_tok(en)?|moe_(k|topk|top_k)": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 8,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)": 40,
    r"d_ff|dff|dim_ff|d_inner|feed_forward_size|mlp_dim": 40,
    r".*rank|.*state(_size)?|hidden_size_per_layer_input|router_hidden_size|block_multiple_of": 8,
    r".*hidden_size|n_embd|d_model|.*emb(ed|edding)?_(dim|size)": 32,
    r"lru_width|word_embed_proj_dim|hidden_size_global|adapter_(in|out|input)_(dim|size)": 32,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 200,
    r"split_ngram_parts|make_ngram_vocab_size_divisible_by": 4,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 16}
# These are what no pattern can say: sizes that must fit each other, and layers that are named by number.
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 1.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_recurrent_layers": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 8, "moe_topk": 2},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "head_dim": 16, "index_num_heads": 2},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        }
    },
    "prophetnet": {"add_cross_attention": False},
    "reformer": {"axial_pos_embds_dim": [8, 24], "axial_pos_shape": [6, 8], "attn_layers": ["local"] * 2},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 64},
    "zamba2": {
        "mamba_headdim": 16,
        "n_mamba_heads": 4,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def tiny_family(family, **changes):
    """Its weights are large enough that every term matters. It attends in the plainest way."""
    torch.manual_seed(0)
    usual = transformers.AutoConfig.for_model(family)
    config = type(usual)(**_shrunk(usual, family) | changes)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if parameters > 20_000_000:
        raise ValueError(f"it still has {parameters:,} parameters")
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    for parameter in model.parameters():  # Biases start at zero and norms at one, which would hide mistakes.
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("bias") and buffer.ndim == 1:  # A router has such a bias. Others are masks.
            buffer += 0.1 * torch.randn_like(buffer)
    return model.eval()


def _shrunk(usual, family):
    """The settings to change. The class works the others out again."""
    settings = usual.to_dict()
    depth = getattr(usual, "num_hidden_layers", None)
    changes = _by_pattern(settings)
    by_layer = {
        name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth
    }
    kept = _layers_of_each_kind([value for value in by_layer.values() if not isinstance(value[0], int)])
    for name, value in by_layer.items():
        changes[name] = [_small(name.removesuffix("_per_layer"), value[layer]) for layer in kept]
    for name in usual.sub_configs:
        if part := getattr(usual, name, None):
            changes[name] = _shrunk(part, part.model_type) | {"model_type": part.model_type}
    if "is_decoder" in settings:
        changes["is_decoder"] = True
    if settings.get("kv_lora_rank"):  # Latent attention has a key and a value for each head.
        changes["num_key_value_heads"] = 4
    derived = {name for name in changes if isinstance(getattr(type(usual), name, None), property)}
    return {name: changes[name] for name in changes.keys() - derived} | SPECIAL.get(family, {})


def _by_pattern(settings):
    changes = {}
    for name, value in settings.items():
        if isinstance(value, dict) and (inner := _by_pattern(value)):
            changes[name] = value | inner
        elif (small := _small(str(name), value)) != value:
            changes[name] = small
    return changes


def _small(name, value):
    if re.fullmatch(r".*_token_(id|index)", name) and (
        value if isinstance(value, list) else [value or 0]
    ) != [0]:
        is_large = isinstance(value, list) or value >= VOCAB_SIZE
        return VOCAB_SIZE - 1 - len(name) % 7 if is_large else value
    if type(value) is not int or value <= 1:
        return value
    return next((small for pattern, small in SMALL.items() if re.fullmatch(pattern, name)), value)


def _layers_of_each_kind(lists):
    """The first layer of each kind, and then the earliest others, in their order."""
    kinds = list(map(str, zip(*lists, strict=True)))
    firsts = dict.fromkeys([*(kinds.index(kind) for kind in kinds), *range(LAYERS)])
    return sorted(list(firsts)[:LAYERS])
