"""What a generation returns. These are also the JSON of `/generate`."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(unsafe_hash=True)  # not frozen, which would make each take three times as long to create
class Alternative:
    id: int
    token: str
    logprob: float | None  # None only for the first token of a scored prompt


@dataclass
class TokenLogprob(Alternative):
    top: list[Alternative]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)  # an answer is the same, whatever the cache held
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
