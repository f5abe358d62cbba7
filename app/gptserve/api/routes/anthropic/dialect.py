"""A turn as a message: its content blocks, and the events that build them."""

import secrets
from collections.abc import Sequence

from fastapi import Response

from gptserve.api.errors import explain, in_anthropics_shape, to_json
from gptserve.api.routes.anthropic.body import MessageBody
from gptserve.api.routes.translating.body import Json
from gptserve.api.routes.translating.dialect import Block, BlockDialect
from gptserve.api.routes.translating.packed_reasoning import pack
from gptserve.engine.chat.turns import Turn
from gptserve.engine.results import Completion, Delta
from gptserve_model.errors import GptserveError

DELTAS = {  # Each kind of block has a type of delta, and a field in that for the new text.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageDialect(BlockDialect):
    """Each block is one content block."""

    def __init__(self, model: str, turn: Turn, body: MessageBody) -> None:
        super().__init__(turn)
        self._body = body
        self._envelope = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "seed": body.seed,
        }
        self._started = False

    def events(self, index: int, delta: Delta) -> list[object]:
        """The first event has the prompt's usage, and what was cached is known only with a first delta."""
        events = super().events(index, delta)
        if self._started:
            return events
        self._started = True
        fields: dict[str, object] = {"content": [], "stop_reason": None, "stop_sequence": None}
        fields["usage"] = self._usage(0)
        return [{"type": "message_start", "message": self._envelope | fields}, *events]

    def block_started(self, block: Block) -> list[object]:
        content = self._content(block)
        if block.kind == "reasoning":
            content["signature"] = ""
        elif block.kind == "call":
            content["input"] = {}
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def block_grew(self, block: Block, piece: str) -> list[object]:
        if block.kind == "reasoning" and self._body.omits_thinking:
            return []
        kind, field = DELTAS[block.kind]
        return [_delta(block, {"type": kind, field: piece})]

    def block_ended(self, block: Block) -> list[object]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        return [
            _delta(block, {"type": "signature_delta", "signature": self._content(block)["signature"]}),
            stop,
        ]

    def finished(self, end: Completion) -> Response:
        message = self._envelope | self._ending(end) | {"usage": self._final_usage(end)}
        content = ",".join(map(self._content_as_json, self._blocks))
        return Response(_with_field(message, "content", f"[{content}]"), media_type="application/json")

    def closing(self, ends: Sequence[Completion]) -> list[object]:
        (end,) = ends
        return [
            {"type": "message_delta", "delta": self._ending(end), "usage": self._final_usage(end)},
            {"type": "message_stop"},
        ]

    def failure(self, error: GptserveError) -> list[object]:
        return [vars(in_anthropics_shape(*explain(error)))]

    def _content(self, block: Block) -> Json:
        """The block as it stands, without a call's input."""
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        # Clients do not send back thinking whose signature is empty, so there is always one.
        shown, hidden = ("", block.text) if self._body.omits_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": pack(hidden)}

    def _content_as_json(self, block: Block) -> str:
        """A call's input goes out as the model wrote it, since parsing would round its numbers."""
        if block.kind == "call":
            return _with_field(self._content(block), "input", block.text if block.complete else "{}")
        return to_json(self._content(block))

    def _ending(self, end: Completion) -> Json:
        finish_reason, sequence = self._turn.splitter.finish_reason(end), None
        if finish_reason == "tool_calls":
            reason = "tool_use"
        elif finish_reason == "stop":
            sequence = self._turn.request.answer.matched_stop
            reason = "end_turn" if sequence is None else "stop_sequence"
        elif end.finish_reason == "length" and end.usage.completion_tokens != self._body.max_new_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, output_tokens: int) -> Json:
        """Anthropic's `input_tokens` leaves out those that were read from the cache."""
        answer = self._turn.request.answer
        cached = answer.cached_tokens or 0
        return {
            "input_tokens": answer.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _final_usage(self, end: Completion) -> Json:
        usage = self._usage(end.usage.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": self._turn.request.answer.reasoning_tokens}
        if self._body.on_context_full == "slide":
            usage["cropped_tokens"] = end.usage.cropped_tokens
        return usage


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _with_field(fields: Json, name: str, json_text: str) -> str:
    """An object as JSON text, with one more field whose value is JSON text already."""
    return f'{to_json(fields).removesuffix("}")},"{name}":{json_text}}}'
