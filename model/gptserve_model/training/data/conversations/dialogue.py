"""One conversation of a file, checked as the server checks a request."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pydantic import Field, ValidationError, field_validator

from gptserve_model.chat.messages import Message, Tool
from gptserve_model.chat.variables import VariableError, VariableFields
from gptserve_model.errors import TextError, printable
from gptserve_model.nesting import TOO_DEEP, is_too_deep
from gptserve_model.training.data.conversations.exports import (
    without_nulls,
    without_padding,
    without_separators,
)
from gptserve_model.training.data.conversations.layouts import messages_of, tools_of
from gptserve_model.training.data.conversations.records import Record, read_records
from gptserve_model.training.data.texts import JSON_KINDS, TextFile

MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")


class WeightedMessage(Message):
    """With a weight of 0, an answer stays in the history and is not learnt."""

    weight: float = Field(1, ge=0, le=1, multiple_of=1)

    @field_validator("content")
    @classmethod
    def _plain_lines(cls, content: str | None) -> str | None:
        """As in other text, CRLF is read as LF."""
        return content and content.replace("\r\n", "\n")


class Dialogue(VariableFields):
    """The fields of a record that a request would have too. Others, such as an id, are of no account."""

    messages: list[WeightedMessage] = Field(fail_fast=True)
    tools: list[Tool] = Field(fail_fast=True)
    had_separators: bool = False


def read_dialogues(files: Sequence[TextFile]) -> Iterator[tuple[str, Dialogue]]:
    """Each conversation, after the name of its place."""
    for file in files:
        for record in read_records(file):
            with naming(record.where):
                dialogue = _dialogue(record)
            yield record.where, dialogue


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put the place of a conversation before any error that it causes."""
    try:
        yield
    except ValidationError as error:
        raise TextError(f"{where}: {_problem(error)}") from None
    except VariableError as error:
        raise TextError(f"{where}: {error.field}: {error}") from None
    except TextError as error:
        raise TextError(f"{where}: {printable(str(error))}") from None


def _dialogue(record: Record) -> Dialogue:
    fields = record.value
    if not isinstance(fields, dict):
        raise TextError(f"it is {JSON_KINDS[type(fields)]}, and each conversation must be one object")
    if is_too_deep(fields):
        raise TextError(f"it is {TOO_DEEP}")
    if media := next((name for name in MEDIA_FIELDS if fields.get(name)), None):
        raise TextError(f"it has the field {media}, and only text can be trained on")
    bare = without_separators(fields)
    tools, messages = without_padding(tools_of(fields), messages_of(bare or fields))
    given = without_nulls({name: fields.get(name) for name in VariableFields.model_fields})
    given |= {"messages": messages, "tools": tools, "had_separators": bare is not None}
    try:
        json.dumps(given, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TextError("it holds half of a surrogate pair, which is not a character") from None
    return Dialogue.model_validate(given)


def _problem(error: ValidationError) -> str:
    """As in "message 2: content: input should be a valid string"."""
    problem = error.errors(include_input=False, include_url=False)[0]
    path = list(map(str, problem["loc"]))
    match problem["loc"]:
        case ("messages", _, "weight"):
            problem["msg"] = "it must be 0 or 1"
    match problem["loc"]:
        case (str(name), int(index), *_):
            path[:2] = [f"{name.removesuffix('s')} {index + 1}"]
    message = problem["msg"].removeprefix("Value error, ")
    return printable(": ".join([*path, message[0].lower() + message[1:]]))
