"""How a model writes its reasoning and its tool calls."""

import re
from dataclasses import dataclass

# A format is text with these slots in it. They are lone surrogates, which no template's own text has.
NAME, ARGUMENTS, CALL_ID, NUMBER = "\udff0", "\udff1", "\udff2", "\udff3"
SLOTS = re.compile(f"([{NAME}-{NUMBER}])")
SHORT_ID = "[A-Za-z0-9]{9}"  # Mistral's templates take no other ids, and its models write such ones.
SLOT_PATTERNS = {CALL_ID: SHORT_ID, NUMBER: "[0-9]{1,4}"}  # The model fills these, and nobody reads them.
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around reasoning, and the white space between it and the answer."""

    opening: str
    closing: str
    gap: str = ""


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are `opening + call + separator + call + ... + closing`."""

    opening: str
    call: str  # It has the name at least once, and the arguments as one JSON object.
    separator: str | None  # Without one, a turn has a single call.
    closing: str
    trigger: str  # It is the start of the opening, and shows that free text has ended and a call has begun.
    anchored: bool = False  # The trigger could be ordinary text, so it counts only at an answer's start.

    @property
    def stands_alone(self) -> bool:
        """Whether several calls are just single ones in a row, with no list around them."""
        if self.separator is None or not self.trigger:
            return False
        return "".join(self.separator.split()) == "".join((self.closing + self.opening).split())

    def write(self, calls: list[tuple[str, str]]) -> str:
        """The text of these names and arguments, for a format with no other slots."""
        texts = [self.call.replace(NAME, name).replace(ARGUMENTS, arguments) for name, arguments in calls]
        return self.opening + (self.separator or "").join(texts) + self.closing


# This is the format of Hermes and Qwen, which small models are the likeliest to have seen.
DEFAULT_CALLS = CallFormat(
    opening='<tool_call>\n{"name": "',
    call=f'{NAME}", "arguments": {ARGUMENTS}',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    trigger="<tool_call>",
)
