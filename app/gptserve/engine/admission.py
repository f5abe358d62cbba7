"""Checks everything about a request that can be known before its first token."""

from collections.abc import Collection
from typing import Any

from gptserve.backends.runner import Capacity
from gptserve.engine.constraint import Grammars
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, GenerationOptions
from gptserve.engine.request import Request
from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo

MAX_REPORTED = 200_000  # log-probabilities in one answer; writing more would hold up other streams


class Admission:
    def __init__(self, model: ModelInfo, capacity: Capacity) -> None:
        self._model, self._capacity, self._grammars = model, capacity, Grammars(model)

    def prepare(self, prompt: Any, options: GenerationOptions, choices: int, score: bool) -> list[Request]:
        model = self._model
        ids = prompt_ids(model, prompt)
        check_ids("logit_bias", options.logit_bias, model)
        if options.stop and model.tokenizer is None:
            raise InvalidRequestError("stop", "this model has no tokenizer, so its answers have no text")
        limit = self._limit(len(ids), options, score)
        reported = choices * (limit + score * len(ids))
        if options.logprobs is not None and reported * (options.logprobs + 1) > MAX_REPORTED:
            raise InvalidRequestError("logprobs", f"tokens x (logprobs + 1) must be at most {MAX_REPORTED}")

        constraint = None
        if options.json_schema is not None and options.regex is not None:
            raise InvalidRequestError("regex", "give json_schema or regex, not both")
        if options.json_schema is not None or options.regex is not None:
            constraint = self._grammars.compile(options.json_schema, options.regex)
            limit = 0 if constraint.complete else limit
        requests = [
            Request(model, ids, options, limit, n, constraint and constraint.copy()) for n in range(choices)
        ]
        for request in requests if score else ():
            request.score_prompt()
        return requests

    def _limit(self, prompt: int, options: GenerationOptions, score: bool) -> int:
        """The most tokens to generate, after a prompt of this length."""
        context, limit = self._model.config.context, options.max_new_tokens
        stops = (options.on_context_full or self._model.defaults.on_context_full) == "stop"
        if prompt > context and (stops or score):
            advice = (
                "a prompt is never cropped to be scored" if score else 'or set on_context_full to "slide"'
            )
            raise InvalidRequestError(
                "prompt", f"it has {prompt} tokens and the model's context is {context}; shorten it, {advice}"
            )
        if stops:  # harnesses ask for one token with a scored prompt, and drop the last entry unseen
            limit = min(limit, max(context - prompt, score))

        # The last new token is never fed back, so it needs no room.
        needed, room = min(prompt + max(0, limit - 1), context), self._capacity.tokens
        if (limit or score) and needed > room:
            raise InvalidRequestError(
                "prompt" if min(prompt, context) > room else "max_new_tokens",
                f"the request needs KV cache for {needed} tokens and there is room for {room}; "
                "ask for less, or raise --kv-memory",
            )
        return limit


def longest_answer(capacity: Capacity, prompt: int, logprobs: int | None, choices: int) -> int:
    """The limit to use when none is given: as much as the server's own limits allow."""
    reportable = MAX_NEW_TOKENS if logprobs is None else MAX_REPORTED // (choices * (logprobs + 1))
    return max(1, min(MAX_NEW_TOKENS, reportable, capacity.tokens - prompt + 1))


def is_batch(prompt: Any) -> bool:
    """Whether it is a list of prompts, and not one prompt's token ids."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def prompt_ids(model: ModelInfo, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return _encode(model, prompt)
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise InvalidRequestError("prompt", "must be text, or a list of one or more token ids")
    check_ids("prompt", prompt, model)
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


def check_ids(param: str, ids: Collection[int], model: ModelInfo) -> None:
    size = model.config.vocab_size
    if ids and (min(ids) < 0 or max(ids) >= size):
        raise InvalidRequestError(param, f"token ids must be from 0 to {size - 1}")
