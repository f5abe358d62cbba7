"""Checks everything about a request that can be known before its first token."""

from collections.abc import Collection
from typing import Any

from gptserve.backends.runner import Capacity
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.request import Request
from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo

MAX_REPORTED = 200_000  # log-probabilities in one answer; writing more would hold up other streams


def prepare(model: ModelInfo, capacity: Capacity, prompt: Any, options: GenerationOptions) -> Request:
    ids = _prompt_ids(model, prompt)
    _check_ids("logit_bias", options.logit_bias, model)
    if options.stop and model.tokenizer is None:
        raise InvalidRequestError("stop", "this model has no tokenizer, so its answers have no text")

    context, limit = model.config.context, options.max_new_tokens
    if (options.on_context_full or model.defaults.on_context_full) == "stop":
        if len(ids) > context:
            raise InvalidRequestError(
                "prompt",
                f"it has {len(ids)} tokens and the model's context is {context}; "
                'shorten it, or set on_context_full to "slide"',
            )
        limit = min(limit, context - len(ids))

    if options.logprobs is not None and limit * (options.logprobs + 1) > MAX_REPORTED:
        raise InvalidRequestError(
            "logprobs", f"max_new_tokens x (logprobs + 1) must be at most {MAX_REPORTED}"
        )

    # The last new token is never fed back, so it needs no room.
    needed, room = min(len(ids) + limit - 1, context), capacity.blocks * capacity.block_size
    if limit and needed > room:
        raise InvalidRequestError(
            "prompt" if min(len(ids), context) > room else "max_new_tokens",
            f"the request needs KV cache for {needed} tokens and there is room for {room}; "
            "ask for less, or raise --kv-memory",
        )
    return Request(model, ids, options, limit)


def _prompt_ids(model: ModelInfo, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return _encode(model, prompt)
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise InvalidRequestError("prompt", "must be text, or a list of one or more token ids")
    _check_ids("prompt", prompt, model)
    return prompt


def _encode(model: ModelInfo, text: str) -> list[int]:
    if model.tokenizer is None:
        raise InvalidRequestError("prompt", "this model has no tokenizer, so give a list of token ids")
    try:
        ids = model.tokenizer.encode(text)
        if not ids:
            ids = model.tokenizer.encode("\n") if model.defaults.bos_id is None else [model.defaults.bos_id]
    except TextError as error:
        raise InvalidRequestError("prompt", str(error)) from None
    if not ids:
        raise InvalidRequestError("prompt", "it is empty, and the model has no token to start a text with")
    return ids


def _check_ids(param: str, ids: Collection[int], model: ModelInfo) -> None:
    size = model.config.vocab_size
    if ids and (min(ids) < 0 or max(ids) >= size):
        raise InvalidRequestError(param, f"token ids must be from 0 to {size - 1}")
