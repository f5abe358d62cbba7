"""A recurrent model of transformers decodes from its state, and gives what it would from the whole text."""

import pytest
import torch

from gptserve.backends.module.cached_decoding import CachedDecoder, find_cached_decoder
from gptserve_model.config import GenerationDefaults
from gptserve_model.importing.modules.adopting import language_module
from gptserve_model.module_model import ModuleModel
from tests.support.families import CONTEXT, tiny_family
from tests.support.running import answers, open_engine


def served_and_expected(family, before=lambda: None):
    """Log-probabilities of answers that are made together."""
    theirs = tiny_family(family)
    lm = language_module(theirs, CONTEXT)
    # Two are alike, and the last goes past the context.
    prompts = [[5], [7, 8, 9], [7, 8, 9], list(range(3, CONTEXT - 2))]
    options = {"max_new_tokens": 12, "logprobs": 0, "seed": 1, "on_context_full": "slide"}
    with open_engine(ModuleModel(family, lm, None, GenerationDefaults(), "it is recurrent")) as engine:
        before()
        results = answers(engine, [(prompt, options) for prompt in prompts])
    served, expected = [], []
    for prompt, result in zip(prompts, results, strict=True):
        for index, entry in enumerate(result.logprobs):
            ids = torch.tensor([(prompt + result.token_ids[:index])[-CONTEXT:]])
            with torch.no_grad():
                logits = theirs(input_ids=ids, use_cache=False).logits[0, -1]
            served.append(entry.logprob)
            expected.append(float(logits.log_softmax(-1)[entry.id]))
    return served, expected


@pytest.mark.parametrize("family", ["mamba", "rwkv", "qwen3_next"])
def test_each_token_inside_the_context_costs_a_call_on_one_token(monkeypatch, family):
    calls, advance = [], CachedDecoder.advance
    monkeypatch.setattr(
        CachedDecoder, "advance", lambda self, ids, state: calls.append(len(ids)) or advance(self, ids, state)
    )
    served, expected = served_and_expected(family, before=calls.clear)
    assert served == pytest.approx(expected, abs=1e-4)
    assert [length for length in calls if length > 1] == [3, 3, CONTEXT - 5] + [CONTEXT] * 6


def test_a_model_whose_past_follows_the_length_or_whose_call_differs_gets_no_cache():
    assert find_cached_decoder(language_module(tiny_family("deepseek_v32"), CONTEXT), "cpu") is None
    hybrid = tiny_family("qwen3_next")
    hybrid.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    hybrid.config.head_dim = 16  # Dynamic scaling needs more than one pair to turn.
    assert find_cached_decoder(language_module(type(hybrid)(hybrid.config), CONTEXT), "cpu") is None
    halved = language_module(tiny_family("mamba"), CONTEXT, lambda module, ids: module(ids).logits / 2)
    assert find_cached_decoder(halved, "cpu") is None
