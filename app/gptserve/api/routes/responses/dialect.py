"""A turn as a response: its output items, and the events that build them."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from gptserve.api.errors import explain
from gptserve.api.routes.responses.body import ResponseBody
from gptserve.api.routes.responses.items import Json
from gptserve.api.routes.translating.dialect import Block, BlockDialect
from gptserve.api.routes.translating.packed_reasoning import pack
from gptserve.engine.chat.turns import Turn, chat_options
from gptserve.engine.engine import Engine
from gptserve.engine.options import NO_LIMIT
from gptserve.engine.results import Alternative, Completion, Delta, TokenLogprob
from gptserve_model.errors import GptserveError

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseDialect(BlockDialect):
    """Each block is one output item. Reasoning and text have one content part, and a call has none."""

    def __init__(self, engine: Engine, turn: Turn, body: ResponseBody) -> None:
        super().__init__(turn)
        self._body = body
        self._tokenizer = engine.model.tokenizer
        self._id = secrets.token_hex(12)
        self._started = _started_response(f"resp_{self._id}", engine, body)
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
        if block.kind == "call":
            return [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        return [
            {
                "type": "response.output_item.added",
                "output_index": block.index,
                "item": item | {"content": []},
            },
            self._event("response.content_part.added", block, part=item["content"][0]),
        ]

    def block_grew(self, block: Block, piece: str) -> list[object]:
        event = self._event(f"{EVENT_PREFIXES[block.kind]}.delta", block, delta=piece)
        if block.kind == "text":
            event["logprobs"] = self._new_logprobs()
        return [event]

    def block_ended(self, block: Block) -> list[object]:
        if block.kind == "text":
            self._new_logprobs()
        item = self._item(block)
        done = f"{EVENT_PREFIXES[block.kind]}.done"
        if block.kind == "call":
            events = [self._event(done, block, name=block.name, arguments=item["arguments"])]
        else:
            (part,) = item["content"]
            logprobs = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
            events = [
                self._event(done, block, text=part["text"], **logprobs),
                self._event("response.content_part.done", block, part=part),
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

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        return event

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
        "reasoning": {"effort": body.reasoning.get("effort"), "summary": None},
        "truncation": body.truncation,
        "metadata": body.metadata,
        "previous_response_id": None,
        "store": False,
    }
