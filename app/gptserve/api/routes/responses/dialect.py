"""A turn as a response: its output items, and the events that build them."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from gptserve.api.errors import explain
from gptserve.api.routes.responses.body import ResponseBody
from gptserve.api.routes.translating.body import Json
from gptserve.api.routes.translating.dialect import Block, BlockDialect
from gptserve.api.routes.translating.packed_reasoning import pack
from gptserve.engine.chat.turns import Turn, chat_options
from gptserve.engine.engine import Engine
from gptserve.engine.options import NO_LIMIT
from gptserve.engine.results import Alternative, Completion, Delta, TokenLogprob
from gptserve_model.errors import GptserveError

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class PartKind(NamedTuple):
    """The item's field that lists such parts, the events' field that numbers them, and the events' names."""

    field: str
    index_field: str
    part_event: str
    text_event: str


OUTPUT_TEXT = PartKind("content", "content_index", "content_part", "output_text")
REASONING_TEXT = PartKind("content", "content_index", "content_part", "reasoning_text")
SUMMARY_TEXT = PartKind("summary", "summary_index", "reasoning_summary_part", "reasoning_summary_text")


class ResponseDialect(BlockDialect):
    """Each block is one output item. Reasoning and text have one content part, and a call has none."""

    def __init__(self, engine: Engine, turn: Turn, body: ResponseBody) -> None:
        super().__init__(turn)
        self._body = body
        self._tokenizer = engine.model.tokenizer
        self._id = secrets.token_hex(12)
        self._started = _started_response(f"resp_{self._id}", engine, body)
        reasoning_kinds = [REASONING_TEXT, SUMMARY_TEXT] if body.wants_summary else [REASONING_TEXT]
        self._part_kinds = {"reasoning": reasoning_kinds, "text": [OUTPUT_TEXT], "call": []}
        self._events_sent = 0
        self._entries: list[TokenLogprob] = []  # There is one for each token so far, if they were asked for.
        self._logprobs: list[Json] = []  # These are the ones that the text has been given.

    def opening(self) -> list[object]:
        return [
            {"type": f"response.{step}", "response": self._started} for step in ("created", "in_progress")
        ]

    def events(self, index: int, delta: Delta) -> list[object]:
        self._entries += delta.logprobs or ()
        return super().events(index, delta)

    def block_started(self, block: Block) -> list[object]:
        item = self._item(block, "in_progress")
        events: list[object] = [
            {"type": "response.output_item.added", "output_index": block.index, "item": item}
        ]
        for kind in self._part_kinds[block.kind]:
            (part,), item[kind.field] = item[kind.field], []
            events.append(self._event(f"{kind.part_event}.added", block, {kind.index_field: 0, "part": part}))
        return events

    def block_grew(self, block: Block, piece: str) -> list[object]:
        if block.kind == "call":
            return [self._event("function_call_arguments.delta", block, {"delta": piece})]
        logprobs = {"logprobs": self._new_logprobs()} if block.kind == "text" else {}
        return [
            self._event(f"{kind.text_event}.delta", block, {kind.index_field: 0, "delta": piece, **logprobs})
            for kind in self._part_kinds[block.kind]
        ]

    def block_ended(self, block: Block) -> list[object]:
        logprobs: Json = {}
        if block.kind == "text":
            self._new_logprobs()  # The last tokens may have had no text.
            logprobs = {"logprobs": self._logprobs}
        item = self._item(block)
        events: list[object] = []
        if block.kind == "call":
            call = {"name": block.name, "arguments": item["arguments"]}
            events.append(self._event("function_call_arguments.done", block, call))
        for kind in self._part_kinds[block.kind]:
            (part,) = item[kind.field]
            events += [
                self._event(
                    f"{kind.text_event}.done", block, {kind.index_field: 0, "text": part["text"], **logprobs}
                ),
                self._event(f"{kind.part_event}.done", block, {kind.index_field: 0, "part": part}),
            ]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def finished(self, end: Completion) -> Json:
        response = self._started | {"output": list(map(self._item, self._blocks)), "usage": self._usage(end)}
        if self._turn.splitter.finish_reason(end) == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def closing(self, ends: Sequence[Completion]) -> list[object]:
        response = self.finished(ends[0])
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure(self, error: GptserveError) -> list[object]:
        """The `openai` package raises only for an event with an `error`, which its own types leave out."""
        status, body = explain(error)
        problem = body.error
        response = self._started | {
            "status": "failed",
            "output": list(map(self._item, self._blocks)),
            "error": {
                "code": "server_error" if status >= 500 else "invalid_prompt",
                "message": problem.message,
            },
        }
        return [
            {**vars(problem), "type": "error", "error": problem},
            {"type": "response.failed", "response": response},
        ]

    def encode(self, events: list[Any]) -> str:
        for event in events:
            event["sequence_number"] = self._events_sent
            self._events_sent += 1
        return super().encode(events)

    def _event(self, name: str, block: Block, fields: Json) -> Json:
        return {
            "type": f"response.{name}",
            "item_id": self._item_id(block),
            "output_index": block.index,
            **fields,
        }

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._id}{block.index:02x}"

    def _item(self, block: Block, status: str | None = None) -> Json:
        """The block as it stands."""
        status = status or ("completed" if block.complete else "incomplete")
        item: Json = {"id": self._item_id(block), "status": status}
        text = block.text
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": text}
        elif block.kind == "text":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs.copy()}
            item |= {"type": "message", "role": "assistant", "content": [part]}
        else:
            item |= {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }
            if self._body.wants_summary:  # Some clients show only a summary, so the reasoning is its own.
                item["summary"] = [{"type": "summary_text", "text": text}]
            if text and "reasoning.encrypted_content" in self._body.include:
                item["encrypted_content"] = pack(text)
        return item

    def _new_logprobs(self) -> list[Json]:
        """The entries of the text's tokens that have come since the last call."""
        if not self._entries:
            return []
        entries = self._entries[self._turn.request.answer.text_tokens]
        new = [
            self._token(entry) | {"top_logprobs": list(map(self._token, entry.top))}
            for entry in entries[len(self._logprobs) :]
        ]
        self._logprobs += new
        return new

    def _token(self, one: Alternative) -> Json:
        piece = self._tokenizer.piece(one.id) if self._tokenizer else b""
        return {"token": one.token, "logprob": one.logprob, "bytes": list(piece)}

    def _usage(self, end: Completion) -> Json:
        usage = end.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._turn.request.answer.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._body.on_context_full == "slide":
            counts["cropped_tokens"] = usage.cropped_tokens
        return counts


def _started_response(id_: str, engine: Engine, body: ResponseBody) -> Json:
    """A response repeats its request's settings, with the defaults that applied."""
    options = chat_options(engine, body)
    return {
        "id": id_,
        "object": "response",
        "created_at": int(time.time()),
        "model": engine.model.name,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "max_output_tokens": None if options.max_new_tokens == NO_LIMIT else options.max_new_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "seed": options.seed,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": body.text.get("format") or {"type": "text"}},
        "reasoning": {"effort": body.reasoning.get("effort"), "summary": body.reasoning.get("summary")},
        "truncation": body.truncation,
        "metadata": body.metadata,
        "previous_response_id": None,
        "store": False,
    }
