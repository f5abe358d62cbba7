"""The process that renders one chat template. It is run as a script, and imports nothing of gptserve.

The first line of its input is the template, its limits and any fixed date. Each later line lists the
variables of some renderings, which share the limits. It is answered by a line that has the `text`, a
`refusal` or an `error` for each. All of them are JSON.
"""

import faulthandler
import json
import os
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for a trainer. In a prompt it writes just that text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def raise_exception(message: str) -> NoReturn:
    """A template calls this to refuse a conversation."""
    raise TemplateError(message)


def strftime_now(today: str | None, form: str) -> str:
    """A template calls this to write today's date into a system prompt."""
    return (datetime.fromisoformat(today) if today else datetime.now()).strftime(form)


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@cache
def compiled(source: str, today: str | None) -> Template:
    """The template in a sandbox, with the settings and helpers that transformers gives it."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = to_json
    helpers = {"raise_exception": raise_exception, "strftime_now": lambda form: strftime_now(today, form)}
    return sandbox.from_string(source, helpers)


def answer(source: str, today: str | None, variables: dict[str, Any], room: int) -> dict[str, str]:
    """Render at most `room` characters. An error is a phrase that goes after "the template"."""
    try:
        text = compiled(source, today).render(variables)
    except MemoryError:
        return {"error": "needs too much memory"}
    except TemplateSyntaxError as error:
        return {"error": f"is not valid Jinja: line {error.lineno}: {error.message!s:.500}"}
    except Exception as error:  # A template can raise anything.
        return {"refusal": f"{error!s:.500}"}
    if len(text) > room:
        return {"error": f"wrote {len(text)} characters, which is far more than it was given"}
    return {"text": text}


def main() -> None:
    """Limit the memory of this process, and then answer each line until the input closes."""
    setup = json.loads(sys.stdin.buffer.readline())
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # macOS refuses this limit, and so does a lower hard limit.
            resource.setrlimit(resource.RLIMIT_AS, (setup["memory_bytes"], setup["memory_bytes"]))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin.buffer:
        # This watchdog needs no GIL, so it also ends a single long operation, such as a huge power.
        faulthandler.dump_traceback_later(setup["seconds"], exit=True, file=nowhere)
        room = 2 * len(line) + setup["extra_characters"]
        results = []
        for variables in json.loads(line):
            results.append(answer(setup["template"], setup["today"], variables, room))
            room -= len(results[-1].get("text", ""))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
