"""What the two OpenAI routes share: their options, their choices and their envelope."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from gptserve.api.intake import ServedOptions
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import random_seed
from gptserve.engine.results import Completion, Delta

MAX_CHOICES = 128  # prompts times n
ALWAYS_REFUSED = (  # unless they are empty or false
    "suffix", "tools", "functions", "audio", "prediction", "reasoning_effort",
    "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "web_search_options", "grammar", "structured_outputs", "mirostat",
    "use_beam_search", "min_tokens", "stop_token_ids", "continue_final_message",
)  # fmt: skip


class OpenAiBody(ServedOptions):
    """Extra fields are ignored, unless they are known to change the answer."""

    model_config = ConfigDict(extra="allow")

    # Each field that we lack, with the values that mean that it is off.
    LACKING: ClassVar[dict[str, list[Any]]] = {
        **{name: [] for name in ALWAYS_REFUSED},
        **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
        **{name: [1] for name in ("typical_p", "length_penalty", "repeat_penalty")},
        "modalities": [["text"]],
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES, description="Answers for each prompt.")
    stream_options: dict[str, bool | None] = Field(
        {}, fail_fast=True, description='{"include_usage": true} adds a usage chunk.'
    )
    response_format: dict[str, Any] = Field({}, description="Of type text, json_object or json_schema.")

    def resolved(self, **changes: Any) -> "OpenAiBody":
        """With one seed for all choices, and the response format as a schema."""
        extra = self.model_extra or {}
        for name, off in (self.LACKING | {"best_of": [self.n]}).items():
            if extra.get(name) and extra[name] not in off:
                raise InvalidRequestError(name, "this field is not supported")
        if (schema := self._schema()) is not None:
            if self.json_schema is not None or self.regex is not None:
                raise InvalidRequestError("response_format", "give only one of it, json_schema and regex")
            changes["json_schema"] = schema
        return self.model_copy(update={"seed": random_seed() if self.seed is None else self.seed} | changes)

    def _schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_object"}:
                return {"type": "object"}
            case other if other in ({}, {"type": "text"}):
                return None
        raise InvalidRequestError(
            "response_format",
            'its type must be text, json_object, or json_schema with {"json_schema": {"schema": {}}}',
        )


class OpenAiDialect:
    """A subclass words one choice."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str, body: OpenAiBody) -> None:
        self._head = {
            "id": self.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._body = body

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        raise NotImplementedError

    def whole(self, answers: Sequence[Completion]) -> object:
        choices = [self._choice(index, answer, streamed=False) for index, answer in enumerate(answers)]
        return {**self._head, "object": self.WHOLE, "choices": choices, **self._totals(answers)}

    def opening(self) -> list[object]:
        return []

    def event(self, index: int, delta: Delta) -> object:
        chunk = {**self._head, "object": self.CHUNK, "choices": [self._choice(index, delta, streamed=True)]}
        return chunk | {"seed": delta.seed} if isinstance(delta, Completion) else chunk

    def closing(self, ends: Sequence[Completion]) -> object | None:
        if not self._body.stream_options.get("include_usage"):
            return None
        return {**self._head, "object": self.CHUNK, "choices": [], **self._totals(ends)}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        reason = delta.finish_reason if isinstance(delta, Completion) else None
        return {"index": index, **self.choice(index, delta, streamed), "finish_reason": reason}

    def _totals(self, ends: Sequence[Completion]) -> dict[str, object]:
        firsts = [end.usage for end in ends[:: self._body.n]]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(end.usage.completion_tokens for end in ends)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        }
        return {"usage": usage, "seed": self._body.seed}
