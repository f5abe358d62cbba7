"""The chat template for a model that has none.

Its headers are plain words. A base model's ChatML tokens, if it has any, were never trained, and an adapter
leaves their embeddings as they are, so the model could not learn to tell them apart or to write one.
"""

import json
from collections.abc import Callable
from contextlib import suppress

from gptserve_model.errors import ChatError, TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer

ROLES = ("system", "user", "assistant")
# A small model's vocabulary may lack capitals, or the colon.
HEADER_STYLES: tuple[Callable[[str], str], ...] = (
    lambda role: f"{role.title()}:\n",
    lambda role: f"{role}:\n",
    lambda role: f"{role.upper()}:\n",
    lambda role: f"{role}\n",
)
# A header ends with its line. After a space, the answer's first token would begin with that space.
TEMPLATE = """\
{{%- set headers = {headers} -%}}
{{{{- {start} -}}}}
{{%- for message in messages -%}}
    {{{{- headers[message.role] + message.content -}}}}
    {{{{- ({end} if message.role == "assistant" else "") + "\\n\\n" -}}}}
{{%- endfor -%}}
{{%- if add_generation_prompt -%}}
    {{{{- headers.assistant -}}}}
{{%- endif -%}}
"""


def plain_template(tokenizer: Tokenizer, end_id: int) -> str:
    """A template that needs no new tokens, and that ends each answer with the token `end_id`."""
    start = "".join(tokenizer.label(id_) for id_ in tokenizer.encode("") if id_ in tokenizer.added)
    values = {"headers": _headers(tokenizer), "start": start, "end": tokenizer.label(end_id)}
    return TEMPLATE.format(**{name: json.dumps(value, ensure_ascii=False) for name, value in values.items()})


def _headers(tokenizer: Tokenizer) -> dict[str, str]:
    for style in HEADER_STYLES:
        with suppress(TextError):
            tokenizer.encode_parts(list(map(style, ROLES)))
            return {role: style(role) for role in ROLES}
    raise ChatError(
        "the model has no chat template, and its tokenizer cannot spell the lines 'User:' and "
        "'Assistant:'; give it a template with --chat-template"
    )
