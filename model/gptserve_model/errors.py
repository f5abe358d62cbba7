"""The root of the exception tree."""

from pydantic import ValidationError

LONGEST_QUOTATION = 400  # This is several lines of a terminal, and more than any of our own messages.


class GptserveError(Exception):
    """A problem that the user can fix. The message names the cause and needs no traceback."""


class ModelError(GptserveError):
    """A model that cannot be found, read or run."""


class TextError(GptserveError):
    """Text that cannot be read or tokenized."""


class ChatError(TextError):
    """A conversation that the model's chat template cannot make a prompt of."""


def first_problem(error: ValidationError) -> tuple[str | None, str]:
    """The field at fault, if there is one, and what is wrong with it. Never echoes the value."""
    problem = error.errors(include_input=False, include_url=False)[0]
    message = "unknown field" if problem["type"] == "extra_forbidden" else problem["msg"]
    message = message.removeprefix("Value error, ")
    if problem["type"] == "missing" and problem["loc"][1:]:
        message += ": " + ".".join(map(str, problem["loc"][1:]))
    return (str(problem["loc"][0]) if problem["loc"] else None), message[0].lower() + message[1:]


def describe(error: ValidationError) -> str:
    """`first_problem` as one line."""
    field, message = first_problem(error)
    return printable(f"{field}: {message}" if field else message)


def printable(text: str) -> str:
    """Text that quotes a file, as one short line with nothing that a terminal would take for a command."""
    if len(text) > LONGEST_QUOTATION:
        text = f"{text[: LONGEST_QUOTATION // 2]}...{text[-LONGEST_QUOTATION // 2 :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class RecordingError(ModelError):
    """A module that no graph can stand for. The message names the operation and the line of its code."""
