"""On a GPU the next step is planned and queued while the device runs the last, and no answer changes."""

import random
from dataclasses import replace
from functools import partial

import pytest

from gptserve.backends.interface import SampledToken
from gptserve.engine.errors import UnavailableError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.plan import PlanEntry
from gptserve.engine.scheduling.slow_grammars import SlowGrammars
from tests.support import graphs
from tests.support.guessing import always_guess
from tests.support.models import LLAMA, random_model, reciting_model
from tests.support.running import answer, answers, open_engine

pytestmark = pytest.mark.gpu
pytest.importorskip("triton", reason="Triton exists only on Linux")

MODEL = random_model(**LLAMA, context=400)
WINDOWED = graphs.random_model(3, {"window", "lag", "gqa", "rotary"}, context=200, layers=3)


def alone(model, jobs):
    with open_engine(model, speculation=False, prefix_cache=False, limits={"run_rows": 0}) as engine:
        return [answer(engine, prompt, **options) for prompt, options in jobs]


def submit(engine, prompt, options):
    request = engine.prepare(prompt, GenerationOptions(**options))
    engine.submit(request)
    return request


def test_every_step_but_the_first_is_queued_behind_another():
    jobs = [([seed] * (5 + seed), {"seed": seed, "max_new_tokens": 90 + 7 * seed}) for seed in range(9)]
    with open_engine(MODEL, "stand-in", start=False) as engine:
        requests = []
        for job in jobs:  # Each arrives while the others decode.
            requests.append(submit(engine, *job))
            engine.step()
        while engine.step():
            pass
        assert [engine.wait_for(request) for request in requests] == alone(MODEL, jobs)
        assert engine.runner.launches_ahead == engine.runner.launches - 1
        assert engine.runner.launches < 25


@pytest.mark.parametrize("options", [{"presence_penalty": 1.0}, {"min_tokens": 30}])
def test_a_request_whose_sampling_follows_from_its_tokens_is_never_planned_ahead(options):
    jobs = [([1], {"seed": 1, "max_new_tokens": 30} | options), ([2], {"seed": 2, "max_new_tokens": 30})]
    with open_engine(MODEL, "stand-in", speculation=False) as engine:
        assert answers(engine, jobs) == alone(MODEL, jobs)
        assert (engine.runner.launches, engine.runner.launches_ahead) == (3, 0)


def test_no_step_is_left_in_the_queue_while_another_engine_has_work():
    with open_engine(MODEL, "stand-in", start=False, speculation=False) as engine:
        submit(engine, [1], {"seed": 1, "max_new_tokens": 300})
        for one in (engine, "other"):
            with engine.time_slicer.turn(one):
                pass
        engine.step()
        assert engine.runner.launches == 1
        engine.time_slicer.leave("other")
        engine.step()
        assert engine.runner.launches == 3


def test_a_slow_grammar_that_sits_out_is_not_planned_into_the_step_after(monkeypatch):
    def sitting_out(_, running, now):
        return {request for request in running[1:] if request.answer.length}

    monkeypatch.setattr(SlowGrammars, "sitting_out", sitting_out)
    with open_engine(MODEL, "stand-in", start=False, speculation=False) as engine:
        submit(engine, [1], {"seed": 1, "max_new_tokens": 300})
        slow = submit(engine, [2], {"seed": 2, "max_new_tokens": 300, "presence_penalty": 1.0})
        for _ in range(6):
            engine.step()
        assert slow.answer.length == 1


def test_speculation_takes_no_step_while_it_has_one_under_way():
    with open_engine(MODEL, "stand-in", start=False) as engine:
        (speculation,) = always_guess(engine.runner)
        first, second = (
            [PlanEntry.of(engine.prepare([token], GenerationOptions()), 0, 1)] for token in (1, 2)
        )
        assert speculation.wanted_room(first, 2) and speculation.propose(first, lambda: False)
        assert speculation.wanted_room(second, 2) is None
        speculation.observe([[SampledToken(0)]], 0.01)
        assert speculation.wanted_room(second, 2)


def test_a_long_prompts_chunks_follow_each_other_with_no_step_between():
    with open_engine(MODEL, "stand-in", start=False, limits={"step_tokens": 100}) as engine:
        submit(engine, [1], {"max_new_tokens": 300, "seed": 0})
        engine.step()
        request = submit(engine, list(range(290)), {"max_new_tokens": 1})
        steps = 0
        while not request.answer.length:
            steps += engine.step()
    assert steps == 4  # One was already queued, and the prompt has three chunks.


def test_a_request_that_repeats_itself_is_guessed_for_and_another_is_not():
    with open_engine(reciting_model([1, 2, 3, 4, 5] * 40, context=200), "stand-in") as engine:
        assert answer(engine, [0], max_new_tokens=190).token_ids == [1, 2, 3, 4, 5] * 38
        assert engine.snapshot().guesses_accepted > 100
    with open_engine(MODEL, "stand-in") as engine:
        answer(engine, [0], max_new_tokens=190, seed=0, temperature=5)
        assert engine.snapshot().tokens_guessed == 0


def test_an_overflow_in_a_queued_step_fails_a_request_only_if_its_answer_reaches_it():
    model = reciting_model([*range(10, 28), 1, 2, 9, 5, 3], eos_ids=(9,))
    model.weights["embedding.weight"][5] = 3e38
    with open_engine(model, "stand-in") as engine:
        assert answer(engine, [0]).token_ids == [*range(10, 28), 1, 2, 9]
        with pytest.raises(UnavailableError, match="not finite"):
            answer(engine, [0], ignore_eos=True)


@pytest.mark.parametrize("model", [MODEL, WINDOWED], ids=["plain", "windowed"])
@pytest.mark.parametrize("seed", range(4))
def test_arrivals_early_ends_cancels_and_preemptions_at_any_moment(model, seed):
    rng, vocabulary = random.Random(seed), model.graph.vocab_size
    opening = rng.choices(range(vocabulary), k=140)
    jobs = [
        (
            opening[: rng.choice([0, 64, 70, 130])] + rng.choices(range(vocabulary), k=rng.randrange(1, 30)),
            {"seed": index, "max_new_tokens": rng.randrange(1, 42), "logprobs": 1}
            | {"stop_token_ids": rng.sample(range(vocabulary), vocabulary // 40)},
        )
        for index in range(40)
    ]
    expected, start = alone(model, jobs), partial(open_engine, model, "stand-in", start=False)
    with start() as engine:
        sliding = engine.runner.capacity.sliding
    limits = {"blocks": rng.choice([5, 9, 30]), "sequences": 6, "step_tokens": rng.choice([40, 100, 2048])}
    limits["sliding"] = sliding and replace(sliding, blocks=rng.choice([5, 8, 20]))
    with start(limits=limits) as engine:
        requests, cancelled, suspended = [], set(), []
        while engine.step() or suspended or len(requests) < len(jobs):
            for _ in range(rng.choice([0, 0, 1, 3])):
                if len(requests) < len(jobs):
                    requests.append(submit(engine, *jobs[len(requests)]))
            if requests and rng.random() < 0.2:
                suspended.append(rng.choice(requests[-6:]))
                engine.suspend(suspended[-1])
            if suspended and rng.random() < 0.7:
                engine.resume(suspended.pop())
            if requests and rng.random() < 0.05:
                cancelled.add(request := rng.choice(requests[-6:]))
                engine.cancel(request)
        assert engine.snapshot().kv_blocks_used == 0
        assert engine.runner.launches_ahead > engine.runner.launches // 4
        for request, wanted in zip(requests, expected, strict=True):
            assert request in cancelled or engine.wait_for(request) == wanted
        assert {"stop", "length"} == {one.finish_reason for one in expected}
