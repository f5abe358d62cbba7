"""The ways in which one request can fail."""

from pydantic import ValidationError

from gptserve_model.errors import GptserveError, first_problem


class InvalidRequestError(GptserveError):
    def __init__(self, param: str | None, problem: str) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param = param

    @classmethod
    def from_validation(cls, error: ValidationError) -> "InvalidRequestError":
        return cls(*first_problem(error))


class UnknownModelError(InvalidRequestError):
    """The server has no model of that name."""


class QueueFullError(GptserveError):
    """Too many requests are waiting already."""


class UnavailableError(GptserveError):
    """The engine has stopped, or the model could not compute this request."""
