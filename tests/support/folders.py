"""Tiny Hugging Face folders."""

import json

import gguf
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


def save_gguf(path, kind):
    """Writes a tiny Llama with matrices of this GGUF type, and returns it with the values that they hold."""
    model, kind = tiny_model("llama", hidden_size=64, intermediate_size=96), gguf.GGMLQuantizationType[kind]
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = [*byte_tokenizer().convert_ids_to_tokens(range(260)), *(f"<{n}>" for n in range(20))]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token.startswith("<|") else 1 for token in tokens])
    writer.add_token_merges(["t h", "th e", "Ġ the"])
    writer.add_bos_token_id(259)
    writer.add_eos_token_id(259)
    writer.add_chat_template("{{ messages[0].content }}")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        stored = kind if tensor.ndim > 1 else gguf.GGMLQuantizationType.F32
        tensor.copy_(torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), stored), stored)))
        if "q_proj" in name or "k_proj" in name:  # GGUF turns neighbouring features together.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        data = gguf.quantize(tensor.numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def assert_same_logits(theirs, ours):
    ids = torch.arange(ours.graph.vocab_size - 100, ours.graph.vocab_size)[None]
    with torch.no_grad():
        torch.testing.assert_close(logits(ours, ids), theirs(ids).logits, rtol=0, atol=2e-4)
