"""The envelope that completions and chat put around their choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from gptserve.api.routes.openai.body import OpenAiBody
from gptserve.api.streaming.dialect import Dialect
from gptserve.engine.results import Completion, Delta


class OpenAiDialect(Dialect):
    """The id, the usage and the list of choices. A subclass gives the fields of one choice."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: str, body: OpenAiBody) -> None:
        self._envelope = {
            "id": self.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._body = body

    @abstractmethod
    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        """The fields of a choice, other than its index and its finish reason."""

    def finish_reason(self, index: int, end: Completion) -> str:
        """It is asked for after the choice's last fields."""
        return end.finish_reason

    def whole(self, answers: Sequence[Completion]) -> object:
        choices = [self._choice(index, answer, streamed=False) for index, answer in enumerate(answers)]
        return {**self._envelope, "object": self.WHOLE_OBJECT, "choices": choices, **self._totals(answers)}

    def events(self, index: int, delta: Delta) -> list[object]:
        chunk = self._chunk([self._choice(index, delta, streamed=True)])
        return [chunk | {"seed": delta.seed} if isinstance(delta, Completion) else chunk]

    def closing(self, ends: Sequence[Completion]) -> list[object]:
        if not self._body.stream_options.get("include_usage"):
            return []
        return [self._chunk([]) | self._totals(ends)]

    def _chunk(self, choices: list[dict[str, object]]) -> dict[str, object]:
        return {**self._envelope, "object": self.CHUNK_OBJECT, "choices": choices}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        fields = self.choice(index, delta, streamed)
        reason = self.finish_reason(index, delta) if isinstance(delta, Completion) else None
        return {"index": index, **fields, "finish_reason": reason}

    def _totals(self, ends: Sequence[Completion]) -> dict[str, object]:
        # A prompt counts once, however many choices it has.
        firsts = [end.usage for end in ends[:: self._body.n]]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(end.usage.completion_tokens for end in ends)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        }
        if self._body.on_context_full == "slide":
            usage["cropped_tokens"] = sum(usage.cropped_tokens for usage in firsts)
        return {"usage": usage, "seed": self._body.seed}
