"""What a generation returns. These are also the JSON of `/generate`."""

from dataclasses import dataclass, field
from typing import Literal

from gptserve_model.errors import GptserveError

FinishReason = Literal["stop", "length"]


@dataclass(unsafe_hash=True)  # Freezing it would make each take three times as long to create.
class Alternative:
    """A token and its log-probability."""

    id: int
    token: str
    logprob: float | None  # It is None only for the first token of a scored prompt.


@dataclass
class TokenLogprob(Alternative):
    """A token of the text, with the likeliest tokens that could have stood in its place."""

    top: list[Alternative]


@dataclass(frozen=True)
class Usage:
    """The token counts of one answer."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)  # An answer is the same, whatever the cache held.
    cropped_tokens: int


@dataclass
class Delta:
    """What is new since the last delta."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None


@dataclass
class Completion(Delta):
    """A whole answer, or the last delta of a stream."""

    model: str
    finish_reason: FinishReason
    seed: int
    usage: Usage


Output = Delta | GptserveError


def is_last(output: Output) -> bool:
    """Whether it is a `Completion` or an error, either of which ends its request."""
    return type(output) is not Delta
