import logging
import re
from functools import cache

import numpy as np
import pytest
import torch

from gptserve.backends.interface import Ceilings
from gptserve.bench import Bench
from gptserve.engine.errors import UnavailableError
from gptserve.engine.options import GenerationOptions
from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import GptserveError
from gptserve_model.importing.modules.adopting import language_module
from gptserve_model.importing.vocabularies import from_tokens
from gptserve_model.module_model import ModuleModel
from tests.importing.modules import classes
from tests.importing.modules.classes import CHARACTERS, CONTEXT, built, greedy
from tests.support.running import all_logits, answer, answers, open_engine, open_runner, serving

PROMPT = [(5 * index + 3) % 31 for index in range(35)]


def model_for(module, characters=CHARACTERS):
    tokenizer = from_tokens(dict(enumerate(characters)))
    return ModuleModel(
        "mine", language_module(module, CONTEXT), tokenizer, GenerationDefaults(), "lstm at x.py:1"
    )


@cache
def model(kind=classes.Recurrent):
    return model_for(built(kind))


@pytest.mark.parametrize("kind", [classes.Recurrent, classes.OnlyLast, classes.Chunked, classes.Untidy])
def test_chunks_in_scattered_blocks_give_the_modules_logits(kind):
    with open_runner(model(kind)) as runner:
        assert runner.backend == "module"
        logits = all_logits(runner, PROMPT, chunk=11)
    with torch.no_grad():
        np.testing.assert_allclose(logits, built(kind).eval().plain(torch.tensor([PROMPT]))[0], atol=1e-5)


@pytest.mark.parametrize("kind", [classes.Recurrent, classes.FixedLength])
def test_an_answer_slides_as_in_the_authors_own_loop(kind):
    with open_engine(model(kind)) as engine:
        got = answer(engine, PROMPT, max_new_tokens=30, temperature=0)
    assert got.token_ids == greedy(built(kind), PROMPT, 30)


def test_seeded_answers_keep_their_bits_in_a_batch_with_preemption_and_cache_hits():
    jobs = [(PROMPT[: 17 + seed], {"max_new_tokens": 20, "seed": seed, "logprobs": 2}) for seed in range(6)]
    with open_engine(model(), prefix_cache=False) as engine:
        alone = [answer(engine, prompt, **options) for prompt, options in jobs]
    with open_engine(model(), limits={"blocks": 7}) as engine:
        together = answers(engine, jobs)
        assert engine.snapshot().preemptions
    assert together == alone
    assert any(one.usage.cached_tokens for one in together)


def test_prefill_that_wants_no_logits_runs_nothing():
    module = built(classes.Recurrent)
    module.register_forward_pre_hook(lambda _, inputs: LENGTHS.append(inputs[0].shape[1]))
    with open_engine(model_for(module), limits={"step_tokens": 8}) as engine:
        LENGTHS.clear()
        answer(engine, PROMPT, max_new_tokens=2)
    assert LENGTHS == [35, 36]


LENGTHS = []


def test_training_further_does_not_change_what_is_served():
    module = built(classes.Recurrent)
    expected = greedy(module, PROMPT, 8)
    with open_engine(model_for(module)) as engine:
        for parameter in module.parameters():
            parameter.data.normal_()
        assert greedy(module, PROMPT, 8) != expected
        assert answer(engine, PROMPT, max_new_tokens=8, temperature=0).token_ids == expected


def test_ids_with_no_text_are_never_sampled():
    with open_engine(model_for(built(classes.Recurrent), CHARACTERS[:5])) as engine:
        assert set(answer(engine, [0], max_new_tokens=60, temperature=2, seed=0).token_ids) == set(range(5))


def test_an_error_in_forward_fails_only_its_own_request(caplog):
    with open_engine(model(classes.Moody), start=False) as engine:
        options = GenerationOptions(max_new_tokens=4, temperature=0)
        failing, other = engine.prepare([7, 7, 7], options), engine.prepare(PROMPT, options)
        engine.submit(failing, other)
        while engine.step():
            pass
        with pytest.raises(UnavailableError, match="own code raised ValueError"):
            engine.wait_for(failing)
        assert engine.wait_for(other).token_ids == greedy(built(classes.Recurrent), PROMPT, 4)
    assert re.search(r"ValueError: three sevens, at \S+classes.py:\d+", caplog.text)


def test_it_says_once_why_it_is_slow(caplog):
    with caplog.at_level(logging.WARNING), open_engine(model()) as engine:
        answers(engine, [(PROMPT, {"max_new_tokens": 3})] * 2)
    assert caplog.text.count("lstm at x.py:1") == 1


def test_the_benchmark_runs_and_claims_no_share_of_the_machines_limits():
    with open_engine(model()) as engine:
        row = Bench(engine, Ceilings(1e9, 1e9)).measure(clients=2, seconds=0)
    assert row.tokens_per_second > 0
    assert row.memory_share is row.arithmetic_share is None


def test_another_dtype_is_refused():
    with pytest.raises(GptserveError, match="int8 is not available on the module backend"):
        open_runner(model(), dtype="int8")


def test_grammars_and_scores_work_over_http_and_attention_is_refused():
    with torch.no_grad():
        expected = built(classes.Recurrent).plain(torch.tensor([PROMPT]))[0].log_softmax(-1)
    with serving(model()) as client:
        assert client.get("/health").json()["backend"] == "module"
        assert client.get("/v1/models").json()["data"][0]["context"] == CONTEXT
        text = client.post("/generate", json={"prompt": "a", "regex": "[0-6]{3}!"}).json()["text"]
        assert re.fullmatch("[0-6]{3}!", text)
        body = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
        scores = client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
        np.testing.assert_allclose(scores[1:], expected[range(len(PROMPT) - 1), PROMPT[1:]], atol=1e-5)
        refusal = client.post("/attention", json={"prompt": "abc"})
        assert refusal.status_code == 400
        assert "module backend" in refusal.text
