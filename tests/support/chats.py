"""Chat templates in the manner of several families, and tiny models that use them."""

import json
from dataclasses import dataclass, replace
from functools import cache

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from gptserve.engine.chat.conversation import ConversationFields
from gptserve_model.chat.history import TOOLS_PROMPT
from gptserve_model.chat.prompts import ChatPrompts
from gptserve_model.config import GenerationDefaults
from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.models import random_model, reciting_model

PAD = "<|pad|>"
CONTEXT = 768


@dataclass(frozen=True)
class Family:
    """A template with its tokens. The first special one ends a turn."""

    template: str
    special: tuple[str, ...] = ("<|im_end|>", "<|im_start|>")
    added: tuple[str, ...] = ()


def chatml(call, tools="{{ tools | tojson }}", answer="{{ m.content }}", opening=""):
    """Turns as ChatML has them. `call` writes `c`, the function of one call."""
    return (
        "{% if tools %}<|im_start|>system\n" + tools + "<|im_end|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% elif m.role == 'assistant' %}<|im_start|>assistant\n" + answer +
        "{% for call in m.tool_calls or [] %}{% set c = call.function %}"
        "{{ '\\n' if m.content or not loop.first }}" + call + "{% endfor %}"
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )  # fmt: skip


TAGGED = '<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>'
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
PLAIN = Family(
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN = Family(
    chatml(
        TAGGED,
        answer="{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}",
        opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    added=(*TAGS, "<think>", "</think>"),
)
# Its tags are plain text, it takes arguments only as text, and it fails if `tools` is None.
HERMES = Family(
    "{% for tool in tools %}{{ tool.function.name + ': ' + tool.function.description }}\n{% endfor %}"
    + chatml(TAGGED.replace("c.arguments | tojson", "'' + c.arguments"), tools="Call them.")
)
LLAMA = Family(
    "<|begin|>{% if tools %}<|role|>system\n\n{{ tools | tojson }}<|eot|>{% endif %}"
    "{% for m in messages %}<|role|>{{ 'ipython' if m.role == 'tool' else m.role }}\n\n"
    "{% if 'tool_calls' in m %}{{ raise_exception('one call a turn') if m.tool_calls | length > 1 }}"
    "{% set c = m.tool_calls[0].function %}"
    '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
    "{% else %}{{ m.content | trim }}{% endif %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n\n{% endif %}",
    ("<|eot|>", "<|begin|>", "<|role|>"),
)
MISTRAL_TURNS = (
    "{% macro checked(id) %}{{ id if id | length == 9 else raise_exception('9 letters') }}{% endmacro %}"
    "<s>{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}[RESULT]{{ checked(m.tool_call_id) }}: {{ m.content }}[/RESULT]"
    "{% elif m.tool_calls %}CALLS_HERE</s>{% elif m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
MISTRAL_TOKENS = ("</s>", "<s>", "[INST]", "[/INST]", "[TOOLS]", "[CALLS]", "[ARGS]", "[RESULT]", "[/RESULT]")
MISTRAL = Family(
    MISTRAL_TURNS.replace(
        "CALLS_HERE",
        "[CALLS][{% for call in m.tool_calls %}{{ (call.function | tojson)[:-1] }}"
        ', "id": "{{ checked(call.id) }}"}{{ ", " if not loop.last }}{% endfor %}]',
    ),
    MISTRAL_TOKENS,
)
NAME_OUTSIDE = Family(
    MISTRAL_TURNS.replace(
        "CALLS_HERE",
        "{% for call in m.tool_calls %}"
        "[CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}",
    ),
    MISTRAL_TOKENS,
)
NAME_LAST = Family(
    chatml('<do>{"n": {{ loop.index }}, "with": {{ c.arguments | tojson }}, "f": "{{ c.name }}"}</do>')
)
XML = Family(
    chatml("<f={{ c.name }}>{% for k, v in c.arguments | items %}<p={{ k }}>{{ v }}</p>{% endfor %}</f>")
)
# It never writes reasoning, but cuts it out of earlier answers, and its prompt opens it.
ALWAYS_THINKING = Family(
    PLAIN.template.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n{% endif", "assistant\n<think>\n{% endif"
    )
)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


TOOLS = [tool("weather", city={"type": "string"}), tool("weather_map", zoom={"enum": [1, 2]})]
QUESTION = [{"role": "user", "content": "Is it wet in Oslo?"}]


@cache
def tokenizer_of(family):
    """Its tokens span the edges of markers and of JSON, as those of real tokenizers do."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    text = [TOOLS_PROMPT, json.dumps(TOOLS), '<tool_call>). {"name": "a", "arguments": {"a": "b"}} </think>.']
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(text, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    inner.add_special_tokens([*family.special, PAD])
    inner.add_tokens([AddedToken(name, normalized=False) for name in family.added])
    return Tokenizer(inner.to_str())


def with_template(model, family):
    eos_ids = (model.tokenizer.id_of(family.special[0]),)
    defaults = GenerationDefaults(eos_ids=eos_ids, chat_template=family.template, on_context_full="stop")
    return replace(model, defaults=defaults)


def babbling(family):
    """A model with random weights."""
    tokenizer = tokenizer_of(family)
    return with_template(random_model(tokenizer, vocab_size=len(tokenizer.ids), context=CONTEXT), family)


@cache
def prompts_of(family):
    return ChatPrompts(babbling(family).info)


def prompt_ids(family, body):
    return ConversationFields(**body).chat_prompt(prompts_of(family)).ids


def prompt_text(family, body):
    return tokenizer_of(family).decode(prompt_ids(family, body))


def saying_at(family, answers):
    """A model that gives each answer after that many tokens and ends its turn. Elsewhere it pads, unseen."""
    tokenizer = tokenizer_of(family)
    script = [tokenizer.id_of(PAD)] * CONTEXT
    for length, answer in answers.items():
        ids = tokenizer.encode(answer + family.special[0])
        script[length - 1 : length - 1 + len(ids)] = ids
    return with_template(reciting_model(script, tokenizer, CONTEXT), family)


def saying(family, body, answer):
    """A model that wants to give this answer to this request, or to any other whose prompt is as long."""
    return saying_at(family, {len(prompt_ids(family, body)): answer})
