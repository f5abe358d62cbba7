"""What an assistant's turn may hold besides text."""

from dataclasses import dataclass
from typing import Any

from gptserve_model.chat.formats import CallFormat, ReasoningFormat


@dataclass(frozen=True)
class CallRules:
    """The calls that a turn may make, and how they are written."""

    format: CallFormat
    schemas: dict[str, dict[str, Any] | None]  # Each tool's name has the schema of its arguments.
    required: bool
    parallel: bool

    @property
    def one_at_a_time(self) -> bool:
        """Whether the grammar ends with each call, and the model is then free to begin another or not.

        Held to either another call or an end, a model that only wants to add a remark repeats its call.
        """
        return self.parallel and self.format.stands_alone


@dataclass(frozen=True)
class TurnRules:
    """A turn is reasoning, if the model has any, and then text, calls or both."""

    reasoning: ReasoningFormat | None
    begins_in_reasoning: bool  # The prompt has opened it.
    calls: CallRules | None
