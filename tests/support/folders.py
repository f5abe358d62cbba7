"""Tiny Hugging Face folders."""

import json

import torch
import transformers
from tokenizers import pre_tokenizers

from tests.support.models import logits

LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
SIZES = {
    "vocab_size": 280,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
GPT2 = {"vocab_size": 280, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 128}
FAMILIES = {
    "gpt2": ("gpt2", GPT2),
    "gpt2 with options": (
        "gpt2",
        GPT2 | {"n_inner": 48, "activation_function": "relu", "scale_attn_weights": False},
    ),
    "llama": ("llama", SIZES),
    "llama with biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama3": (
        "llama",
        SIZES | {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "linear rope": (
        "llama",
        SIZES | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3}},
    ),
    "qwen2": ("qwen2", SIZES | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", SIZES | {"head_dim": 24}),
}


def tiny_model(family, seed=0, **changes):
    kind, options = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Biases start at zero and norms at one, which would hide mistakes.
        parameter.data += torch.randn_like(parameter) * 0.15
    return model.eval()


def save_tiny(family, folder, seed=0, **saving):
    model = tiny_model(family, seed)
    model.save_pretrained(folder, **saving)
    return model


def byte_tokenizer(**options):
    tokens = [*LETTERS, "th", "the", "Ġthe", "<|endoftext|>"]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the")]
    return transformers.GPT2Tokenizer({token: id_ for id_, token in enumerate(tokens)}, merges, **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def assert_same_logits(theirs, ours):
    ids = torch.arange(ours.graph.vocab_size - 100, ours.graph.vocab_size)[None]
    with torch.no_grad():
        torch.testing.assert_close(logits(ours, ids), theirs(ids).logits, rtol=0, atol=2e-4)
