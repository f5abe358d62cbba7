"""Hugging Face models give what transformers gives."""

import json

import numpy as np
import pytest
import torch
import transformers

from gptserve_model.errors import ModelError
from gptserve_model.loading import load_model
from tests.running import all_logits, answer, interpreted, open_engine, open_runner

SIZES = {
    "vocab_size": 211,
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
GPT2 = {"vocab_size": 211, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 128}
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


def save_tiny(family, folder, **saving):
    kind, options = FAMILIES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **options))
    for parameter in model.parameters():  # biases start at zero and norms at one, which would hide mistakes
        parameter.data += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder, **saving)
    return model.eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_as_transformers(theirs, ours, prompt, backend):
    """Log-probabilities within 1e-3, and the same greedy tokens. Returns our answer, and their ids."""
    with torch.no_grad():
        inputs = torch.tensor([prompt])
        ids = theirs.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=False,
            max_new_tokens=40,
            eos_token_id=-1,
        )[0].tolist()
        expected = theirs(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
    with open_runner(ours, backend, dtype="float32") as runner:
        assert np.abs(torch.tensor(all_logits(runner, ids)).log_softmax(-1).numpy() - expected).max() < 1e-3
    with open_engine(ours, backend, dtype="float32") as engine:
        result = answer(engine, prompt, temperature=0, max_new_tokens=40, logprobs=0, ignore_eos=True)
    assert result.token_ids == ids[len(prompt) :]
    chosen = expected[np.arange(len(prompt) - 1, len(ids) - 1), result.token_ids]
    assert np.abs([entry.logprob for entry in result.logprobs] - chosen).max() < 1e-3
    return result, ids


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_random_models(family, backend, tmp_path):
    if interpreted(backend) and family != "qwen3":
        pytest.skip("one family is enough for the interpreter")
    theirs = save_tiny(family, tmp_path)
    assert_same_as_transformers(theirs, load_model(tmp_path), list(range(5, 55)), backend)


def test_a_sharded_folder(tmp_path):
    theirs = save_tiny("llama", tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_as_transformers(theirs, load_model(tmp_path), [5, 6], "cpu")


def test_rope_options_as_transformers_4_wrote_them(tmp_path):
    save_tiny("linear rope", tmp_path)
    expected = load_model(tmp_path).config
    edit_config(tmp_path, rope_parameters=None, rope_theta=1000, rope_scaling={"type": "linear", "factor": 2})
    assert load_model(tmp_path).config == expected


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"model_type": "mixtral"}, "model_type = 'mixtral'"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling.rope_type = 'yarn'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ("llama", {"never_heard_of": 3}, "never_heard_of"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.* has no place"),
        ("llama", {"attention_bias": True}, "q_proj.bias' is missing"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(family, change, named, tmp_path):
    save_tiny(family, tmp_path)
    edit_config(tmp_path, **change)
    with pytest.raises(ModelError, match=named):
        load_model(tmp_path)


def test_generation_defaults_come_from_the_folder(tmp_path):
    save_tiny("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}', encoding="utf-8-sig")
    defaults = load_model(tmp_path).defaults
    assert (defaults.bos_id, defaults.eos_ids, defaults.on_context_full) == (1, (7, 9), "stop")


@pytest.mark.network
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_from_the_hub(name, backend):
    if interpreted(backend):
        pytest.skip("too large for the interpreter")
    text = "In 1969, the naïve engineers 🦊 of the lunar programme wrote that"
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(name), load_model(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = ours.tokenizer.encode(text)
    assert prompt == tokenizer.encode(text)
    result, ids = assert_same_as_transformers(theirs, ours, prompt, backend)
    assert text + result.text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.network
def test_a_hub_name_that_does_not_exist():
    with pytest.raises(ModelError, match="hub did not supply it"):
        load_model("openai-community/no-such-model")
