"""Free text keeps every look-ahead, and the grammar still starts at exactly the token that begins a call."""

import gc
import json
import weakref

import pytest

from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.turns import prepare_chat
from gptserve.engine.decoding.grammar.grammars import Grammars
from gptserve.engine.options import GenerationOptions
from gptserve_model.chat.prompts import ChatPrompts
from tests.support.chats import QUESTION, QWEN, babbling, tool
from tests.support.guessing import always_guess
from tests.support.running import open_engine, run_together

MODEL = babbling(QWEN)
CONVERSATION = ConversationFields(messages=QUESTION, tools=[tool("f", a={"enum": [1, 2, 3]})])
LIKED = {MODEL.tokenizer.id_of("<tool_call>"): 4.0, MODEL.defaults.eos_ids[0]: -3.0}


def turns(engine, conversation=CONVERSATION, **options):
    options = GenerationOptions(**{"seed": 1, "max_new_tokens": 90, "logit_bias": LIKED} | options)
    prepared = prepare_chat(engine, conversation, options, 6)
    answers = run_together(engine, [turn.request for turn in prepared])
    return [turn.splitter.whole(answer) for turn, answer in zip(prepared, answers, strict=True)]


@pytest.fixture(scope="module")
def token_by_token():
    with open_engine(MODEL, lookaheads=lambda _: []) as engine:
        expected = turns(engine)
    calls = [call for turn in expected if turn.text for call in turn.tool_calls if call.complete]
    assert len(calls) > 3
    assert all(json.loads(call.arguments)["a"] in (1, 2, 3) for call in calls)
    return [turn.token_ids for turn in expected]


@pytest.mark.parametrize("settings", [{}, {"lookaheads": always_guess}], ids=["runs", "guesses"])
def test_no_look_ahead_changes_a_turn(token_by_token, settings):
    with open_engine(MODEL, **settings) as engine:
        assert [turn.token_ids for turn in turns(engine)] == token_by_token


def test_a_step_that_was_queued_without_the_grammar_does_not_count(token_by_token):
    pytest.importorskip("triton", reason="Triton exists only on Linux")
    with open_engine(MODEL, "stand-in", speculation=False, limits={"longest_run": 3}) as engine:
        assert [turn.token_ids for turn in turns(engine)] == token_by_token
        assert engine.runner.launches_ahead


def test_text_among_tools_takes_as_few_steps_as_any():
    banned = dict.fromkeys(LIKED, -100)
    with open_engine(MODEL, start=False) as engine:
        options = GenerationOptions(seed=1, max_new_tokens=90, logit_bias=banned)
        (turn,) = prepare_chat(engine, CONVERSATION, options)
        steps = []
        for request in (engine.prepare(turn.request.tokens.copy(), options), turn.request):
            engine.submit(request)
            steps.append(sum(iter(engine.step, False)))
    assert steps[1] <= steps[0] < 30


def test_a_turn_and_a_template_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with open_engine(MODEL, start=False) as engine:
            sampler = weakref.ref(
                prepare_chat(engine, CONVERSATION, GenerationOptions())[0].request.answer.sampler
            )
        prompts = ChatPrompts(MODEL.info)
        CONVERSATION.chat_prompt(prompts)
        prompts = weakref.ref(prompts)
        assert (sampler(), prompts()) == (None, None)
    finally:
        gc.enable()


def test_a_grammar_is_checked_once_for_each_client():
    grammars, schema = Grammars(MODEL.info), {"type": "boolean"}
    assert grammars.grammar(schema, None, "a") is grammars.grammar(dict(schema), None, "a")
    assert grammars.grammar(schema, None, "a") is not grammars.grammar(schema, None, "b")
