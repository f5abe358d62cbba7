"""Tiny random models of transformers' families trace, each for something that it does in its own way."""

import pytest
import torch

from gptserve_model.language_module import LanguageModule
from tests.importing.recording.traced import traced_rightly

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8,
    "num_key_value_heads": 2, "intermediate_size": 48, "max_position_embeddings": 32, "sliding_window": 5,
    "num_local_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0,
}  # fmt: skip


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("gpt_neox", {}),
        ("bloom", {}),
        ("gemma2", {"attn_implementation": "eager"}),
        ("gpt_oss", {}),
        ("phimoe", {}),
        *(("mixtral", {"experts_implementation": way}) for way in ("eager", "batched_mm", "grouped_mm")),
    ],
)
def test_a_family_gives_its_logits_from_all_of_its_parameters(family, options):
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = AutoConfig.for_model(family)
    config = AutoConfig.for_model(family, **{key: size for key, size in SIZES.items() if hasattr(usual, key)})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, **options).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    graph, _ = traced_rightly(LanguageModule(model, lambda ids: model(ids, use_cache=False).logits, 64, 32))
    assert {name for name, _ in model.named_parameters()} <= set(graph.tensors)
