"""A chat model and its server, for comparing the Responses and Messages APIs with chat completions."""

import string
from contextlib import contextmanager
from dataclasses import replace

import anthropic
import openai

from gptserve_model.config import GenerationDefaults
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support import chats
from tests.support.models import random_model
from tests.support.running import serving

TOKENIZER = Tokenizer.from_characters(string.printable[:95] + "\n")
END = max(TOKENIZER.ids)
# It writes all that it is given, so that a field which is dropped changes the prompt.
TEMPLATE = """{% if reasoning_effort %}effort: {{ reasoning_effort }}
{% endif %}{{ greeting }}{% for m in messages %}{{ m.role }}: \
{% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}{{ m.content }}
{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"""
DEFAULTS = GenerationDefaults(chat_template=TEMPLATE, on_context_full="stop")
MODEL = replace(random_model(TOKENIZER, vocab_size=len(TOKENIZER.ids), context=1200), defaults=DEFAULTS)

HELLO = [{"role": "user", "content": "hello"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": WEATHER}}
    for name in ("weather", "time")
]
# This is a turn that reasons, speaks and calls twice, and what follows it.
CHAT_HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?\nAnd time?"},
    {
        "role": "assistant",
        "reasoning_content": "Two calls.",
        "content": "Looking.",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
            {"id": "b", "type": "function", "function": {"name": "time", "arguments": '{"city": "Rome"}'}},
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "rain"},
    {"role": "tool", "tool_call_id": "b", "content": "Error: no clock"},
    {"role": "user", "content": "Thanks."},
]


REASONING, TEXT = "<think>\nTwo calls.\n</think>", "\n\nLooking."
CALLS = "".join(
    f'\n<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for name, city in (("weather", "Oslo"), ("time", "Rome"))
)


def calling_model():
    """It answers HELLO and CHAT_TOOLS with reasoning, text and two calls."""
    return chats.saying(chats.QWEN, {"messages": HELLO, "tools": CHAT_TOOLS}, REASONING + TEXT + CALLS)


@contextmanager
def recording(model=MODEL, **settings):
    """`serving`, with each submitted request kept in the client's `requests`."""
    with serving(model, **settings) as client:
        submit, client.requests = client.engine.submit, []
        client.engine.submit = lambda *requests: (client.requests.extend(requests), submit(*requests))
        yield client


def assert_same_tokens_as_chat(client, **chat):
    """The last request had the prompt and the answer that this chat completion has."""
    response = client.post("/v1/chat/completions", json=chat)
    assert response.status_code == 200, response.text
    first, second = client.requests[-2:]
    tokenizer = client.engine.model.tokenizer
    assert list(map(tokenizer.label, first.tokens)) == list(map(tokenizer.label, second.tokens))
    assert first.answer.length == second.answer.length > 0
    return response.json()["choices"][0]


def openai_of(client, key="unused"):
    url = str(client.base_url.join("/v1"))
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_of(client, **key):
    settings = {"max_retries": 0, "_strict_response_validation": True, **(key or {"api_key": "unused"})}
    return anthropic.Anthropic(base_url=str(client.base_url), **settings)
