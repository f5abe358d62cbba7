"""Counts what is in the files and is not learnt, so that each run can say so."""

import logging
from typing import Literal

from pydantic import BaseModel

log = logging.getLogger(__name__)

Kind = Literal[
    "too_long",
    "shortened",
    "no_answer",
    "empty",
    "unasked",
    "unanswered",
    "system",
    "reasoning",
    "text",
    "separators",
]
WORDING: dict[Kind, str] = {
    "too_long": "Left out, since even the first answer ends beyond {context} tokens (--context)",
    "shortened": "Only the answers that end within {context} tokens (--context) are learnt",
    "no_answer": "Left out, since there is no answer to learn",
    "empty": "An empty answer is not learnt",
    "unasked": "An answer that comes before any message is not learnt",
    "unanswered": "The messages after the last answer are not used",
    "separators": "The separator after the prompt, and any stop text after the completion, are taken out",
    "system": "The chat template leaves out the system message, or rewrites it",
    "reasoning": "Reasoning is not learnt, since the chat template has no place for it",
    "text": "The chat template leaves out an answer's text, or rewrites it",
}
PLACES_NAMED = 10  # Set by hand, to fit in a few lines of a terminal.


class Omissions(BaseModel):
    """For each kind, the number of conversations and the places of the first few."""

    conversations: int = 0  # This counts all that were read.
    needed_context: int = (
        0  # This context would hold the first answer of every conversation that is too long.
    )
    counts: dict[Kind, int] = {}
    places: dict[Kind, list[str]] = {}

    def add(self, kind: Kind, where: str) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + 1
        if self.counts[kind] <= PLACES_NAMED:
            self.places.setdefault(kind, []).append(where)

    def report(self, context: int) -> None:
        for kind in filter(self.counts.__contains__, WORDING):
            count, places = self.counts[kind], self.places[kind]
            more = f"; and {count - len(places):,} more" if count > len(places) else ""
            log.warning(
                "%s, in %s of %s conversations: %s%s.",
                WORDING[kind].format(context=f"{context:,}"), f"{count:,}", f"{self.conversations:,}",
                "; ".join(places), more,
            )  # fmt: skip
