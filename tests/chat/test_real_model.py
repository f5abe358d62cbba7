"""A real model of 135M parameters, which was never taught to call tools, makes valid calls and ends them."""

import json

import jsonschema
import pytest

from gptserve.backends.settings import RunnerSettings
from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.turns import prepare_chat
from gptserve.engine.options import GenerationOptions
from gptserve.hosting.startup import start_engine
from gptserve_model.importing.settings import ImportSettings

pytestmark = pytest.mark.network
TEXT, WHOLE, NUMBER, SWITCH = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(optional=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [n for n in properties if n not in optional],
    }


def many(items, **bounds):
    return {"type": "array", "items": items, **bounds}


POINT = record(x=NUMBER, y=NUMBER)
REQUESTS = {
    "get_weather": ("What is the weather in Paris?", record(city=TEXT, unit={"enum": ["C", "F"]})),
    "get_time": ("What time is it?", None),
    "add": ("Add 17 and 25.", record(a=WHOLE, b=WHOLE)),
    "convert": ("Convert 12.5 dollars to euros.", record(amount=NUMBER, source=TEXT, target=TEXT)),
    "search": ("Find pages about otters.", record(["limit"], query=TEXT, limit=WHOLE | {"maximum": 20})),
    "send_email": ("Tell ann@example.com I am late.", record(to=TEXT | {"format": "email"}, body=TEXT)),
    "book": ("Book a table for 2 on 3 May 2027.", record(day=TEXT | {"format": "date"}, people=WHOLE)),
    "set_light": ("Turn the kitchen light on.", record(room=TEXT, on=SWITCH)),
    "tag": ("Tag this photo of a dog on a beach.", record(tags=many(TEXT))),
    "mean": ("What is the mean of 3, 4 and 8?", record(values=many(NUMBER, minItems=1))),
    "move": ("Move to (3, 4).", record(to={"$ref": "#/$defs/Point"}) | {"$defs": {"Point": POINT}}),
    "draw": ("Draw a triangle.", record(points=many(POINT, maxItems=6))),
    "add_user": (
        "Add Bob, whose age is unknown.",
        record(name=TEXT, age={"anyOf": [WHOLE, {"type": "null"}]}),
    ),
    "find_zip": ("Which town has the code 90210?", record(code=TEXT | {"pattern": "^[0-9]{5}$"})),
    "rate": ("Give the film four stars.", record(stars=WHOLE | {"minimum": 1, "maximum": 5})),
    "run_sql": ("Count the rows of the table users.", record(query=TEXT)),
    "open_page": ("Open the home page of example.com.", record(url=TEXT | {"format": "uri"})),
    "set_options": ("Turn dark mode on.", record(options={"type": "object", "additionalProperties": SWITCH})),
    "ship": ("Ship it to 5 Elm Street, Leeds.", record(address=record(street=TEXT, city=TEXT), fast=SWITCH)),
    "translate": ("Say 'good morning' in German.", record(text=TEXT, language=TEXT | {"default": "en"})),
}


def test_two_hundred_forced_calls():
    engine = start_engine("HuggingFaceTB/SmolLM2-135M-Instruct", ImportSettings(), RunnerSettings(), None)
    try:
        turns = []
        for seed, (name, (question, schema)) in enumerate(REQUESTS.items()):
            conversation = ConversationFields(
                messages=[{"role": "user", "content": question}],
                tools=[{"function": {"name": name, "parameters": schema}}],
                tool_choice="required",
            )
            options = GenerationOptions(temperature=1, max_new_tokens=256, seed=seed)
            turns += prepare_chat(engine, conversation, options, 10)
        for turn in turns:
            engine.submit(turn.request)
        answers = [turn.splitter.whole(engine.wait_for(turn.request)) for turn in turns]
    finally:
        engine.close()
    ended = [answer for answer in answers if answer.finish_reason == "tool_calls"]
    assert len(ended) >= 180
    for call in (
        call for answer in answers for call in answer.tool_calls if call.complete or answer in ended
    ):
        schema = REQUESTS[call.name][1] or {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema, format_checker=jsonschema.FormatChecker())
