"""The ways in which one request can fail."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gptserve_model.errors import GptserveError, first_problem

Fields = TypeVar("Fields", bound=BaseModel)


class InvalidRequestError(GptserveError):
    """The request itself is at fault. `param` names the field, if it is one field."""

    def __init__(self, param: str | None, problem: str) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param, self.problem = param, problem

    def __reduce__(self) -> tuple[Any, ...]:
        """A multiprocessing pool hangs for good on an error from a worker that it cannot rebuild."""
        return type(self), (self.param, self.problem)


class ContextLengthError(InvalidRequestError):
    """The prompt is longer than the model's context."""


class UnknownModelError(InvalidRequestError):
    """The server has no model of that name."""


class QueueFullError(GptserveError):
    """Too many requests are waiting already."""


class UnavailableError(GptserveError):
    """The engine has stopped, or the model could not compute this request."""


def validate(kind: type[Fields], values: dict[str, Any]) -> Fields:
    """A request's values as `kind`, or an error that names the first bad field."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InvalidRequestError(*first_problem(error)) from None
