"""A tiny model makes several tokens in one call into the kernels, and they are the same tokens."""

import pytest

from gptserve.backends.cpu.runner import CpuRunner
from gptserve.engine.errors import UnavailableError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.models import BIASES, LLAMA, random_model, reciting_model
from tests.support.running import answer, answers, open_engine


@pytest.fixture
def steps(monkeypatch):
    """The chunks of every step."""
    seen, step = [], CpuRunner.step
    monkeypatch.setattr(CpuRunner, "step", lambda self, chunks: seen.append(chunks) or step(self, chunks))
    return seen


@pytest.mark.parametrize("shape", [LLAMA | {"tied": False}, BIASES])
@pytest.mark.parametrize("lengths", [[3], [40], [40, 45], [1, 20, 33, 39, 40, 60]])
@pytest.mark.parametrize(
    "penalties", [{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.4}, {"presence_penalty": -1.5}]
)
def test_inside_the_window_across_its_edge_and_past_it(steps, shape, lengths, penalties):
    model = random_model(**shape, context=40)
    options = {"logprobs": 2, "top_p": 0.9, "logit_bias": {7: 2}} | penalties
    jobs = [(list(range(n)), options | {"seed": n, "max_new_tokens": 30 + n}) for n in lengths]
    with open_engine(model, speculation=False, limits={"run_rows": 0}) as engine:
        expected = [answer(engine, prompt, **options) for prompt, options in jobs]
    steps.clear()
    with open_engine(model, speculation=False) as engine:
        assert answers(engine, jobs) == expected
    assert any(chunk.run for chunks in steps for chunk in chunks)


@pytest.mark.parametrize(("options", "text"), [({"stop": "or"}, "hello w"), ({}, "hello world")])
def test_what_a_run_makes_past_the_end_is_dropped(steps, options, text):
    script = reciting_model("hello world\nand more")
    with open_engine(
        reciting_model("hello world\nand more", eos_ids=tuple(script.tokenizer.encode("\n")))
    ) as engine:
        result = answer(engine, "a", **options)
    assert (result.text, result.finish_reason, len(steps)) == (text, "stop", 2)
    assert result.usage.completion_tokens == len(result.token_ids) == len(text) + 1 + len(options)


def test_the_first_token_does_not_wait_for_a_run_and_a_run_ends_with_min_tokens(steps):
    with open_engine(random_model(), speculation=False) as engine:
        answer(engine, [1], max_new_tokens=9)
        answer(engine, [1], max_new_tokens=9, min_tokens=4)
    assert [chunks[0].run for chunks in steps] == [0, 7, 0, 2, 4]


GRAMMARS = [
    {"regex": r"([a-f]{9,}\.[0-9]{3,}; )+"},
    {"regex": r"[a-z]{30}[0-9]{30}", "repetition_penalty": 1.3},
    {"regex": r"[a-z ]+", "min_tokens": 20},
    {"json_schema": {"type": "array", "items": {"type": "string"}, "minItems": 9}},
    {"json_schema": {"type": "array", "items": {"type": "number"}, "minItems": 9}},
]


@pytest.mark.parametrize("together", [False, True])
def test_a_grammar_gets_runs_while_its_mask_stays_the_same(steps, together):
    tokenizer = Tokenizer.from_characters("abc")
    model = random_model(tokenizer, eos_ids=(259,), vocab_size=260)
    jobs = [("a", one | {"seed": seed, "max_new_tokens": 80}) for one in [*GRAMMARS, {}] for seed in range(3)]
    with open_engine(model, speculation=False, limits={"run_rows": 0}) as engine:
        expected = [answer(engine, prompt, **options) for prompt, options in jobs]
    steps.clear()
    with open_engine(model) as engine:
        batches = [jobs] if together else [[job] for job in jobs]
        assert [one for batch in batches for one in answers(engine, batch)] == expected
    assert any(chunk.run > 1 and chunk.specs[-1].allowed is not None for chunks in steps for chunk in chunks)


def test_one_grammar_among_many_shortens_their_runs_and_does_not_end_them(steps):
    model = random_model(Tokenizer.from_characters("abc"), vocab_size=260)
    jobs = [("a", {"regex": "([a-c][0-9])+", "max_new_tokens": 40})] + [("b", {"max_new_tokens": 40})] * 3
    with open_engine(model, speculation=False) as engine:
        answers(engine, jobs)
    assert [0, 3, 3, 3] in [[chunk.run for chunk in chunks] for chunks in steps]


def test_an_overflow_fails_a_request_only_if_its_answer_reaches_it():
    model = reciting_model([1, 2, 9, 5, 3], eos_ids=(9,))
    model.weights["embedding.weight"][5] = 3e38
    with open_engine(model) as engine:
        assert answer(engine, [0]).token_ids == [1, 2, 9]
        with pytest.raises(UnavailableError, match="not finite"):
            answer(engine, [0], ignore_eos=True)
