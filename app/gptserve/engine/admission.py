"""Checks everything about a request that can be known before its first token."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gptserve.backends.interface import Capacity
from gptserve.engine.decoding.grammar.constraint import Grammars
from gptserve.engine.decoding.sampler import end_ids
from gptserve.engine.errors import ContextLengthError, InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, NO_LIMIT, GenerationOptions
from gptserve.engine.request import Request
from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo

MAX_REPORTED = 200_000  # log-probabilities in one answer; writing more would hold up other streams


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation. Unless it ends inside a message, its answer is a `new_turn`."""

    ids: list[int]
    new_turn: bool


class Admission:
    """Turns a prompt and its options into requests that can run, or says why they cannot."""

    def __init__(self, model: ModelInfo, capacity: Capacity) -> None:
        self._model, self._capacity, self._grammars = model, capacity, Grammars(model)

    def prepare(self, prompt: Any, options: GenerationOptions, choices: int, score: bool) -> list[Request]:
        model = self._model
        if isinstance(prompt, ChatPrompt):
            param, ids, new_turn = "messages", prompt.ids, prompt.new_turn
        else:
            param, ids, new_turn = "prompt", prompt_ids(model, prompt), False
        self._check_options(options)
        limit = self._limit(param, len(ids), options, choices, score)
        reported = choices * (limit + score * len(ids))
        if options.logprobs is not None and reported * (options.logprobs + 1) > MAX_REPORTED:
            raise InvalidRequestError("logprobs", f"tokens x (logprobs + 1) must be at most {MAX_REPORTED}")

        constraint = None
        if options.json_schema is not None or options.regex is not None:
            constraint = self._grammars.compile(options.json_schema, options.regex)
            limit = 0 if constraint.complete else limit
        requests = [
            Request(model, ids, options, limit, choice, constraint and constraint.copy(), new_turn)
            for choice in range(choices)
        ]
        for request in requests if score else ():
            request.score_prompt()
        return requests

    def _check_options(self, options: GenerationOptions) -> None:
        model, allowed = self._model, options.allowed_token_ids
        check_ids("logit_bias", options.logit_bias, model)
        check_ids("stop_token_ids", options.stop_token_ids, model)
        check_ids("allowed_token_ids", allowed or (), model)
        if options.stop and model.tokenizer is None:
            raise InvalidRequestError("stop", "this model has no tokenizer, so its answers have no text")
        if options.json_schema is not None and options.regex is not None:
            raise InvalidRequestError("regex", "give json_schema or regex, not both")
        if options.min_tokens > options.max_new_tokens != NO_LIMIT:
            raise InvalidRequestError(
                "min_tokens", f"it is over the limit of {options.max_new_tokens} tokens"
            )
        if allowed is None:
            return
        if options.json_schema is not None or options.regex is not None:
            raise InvalidRequestError("allowed_token_ids", "it cannot be combined with a schema or a regex")
        usable = model.tokenizer.ids.intersection(allowed) if model.tokenizer else frozenset(allowed)
        if not usable:
            raise InvalidRequestError("allowed_token_ids", "the tokenizer has none of them")
        if options.min_tokens and usable <= end_ids(model, options):
            raise InvalidRequestError("min_tokens", "each of allowed_token_ids ends the answer")

    def _limit(self, param: str, prompt: int, options: GenerationOptions, choices: int, score: bool) -> int:
        """The most tokens to generate, after a prompt of this length."""
        context, limit = self._model.config.context, options.max_new_tokens
        stops = (options.on_context_full or self._model.defaults.on_context_full) == "stop"
        if prompt > context and (stops or score):
            raise too_long(param, prompt, context, score)
        if limit == NO_LIMIT:
            # A sliding answer has no natural end, so it gets as many tokens as the context holds.
            stops = options.on_context_full != "slide" and prompt <= context
            limit = min(
                max(context, options.min_tokens), self._longest_answer(prompt, options, choices, score)
            )
        if stops:  # harnesses ask for one token with a scored prompt, and drop the last entry unseen
            limit = min(limit, max(context - prompt, score))

        # The last new token is never fed back, so it needs no room.
        needed, room = min(prompt + max(0, limit - 1), context), self._capacity.tokens
        if (limit or score) and needed > room:
            raise InvalidRequestError(
                param if min(prompt, context) > room else "max_new_tokens",
                f"the request needs KV cache for {needed} tokens and there is room for {room}; "
                "ask for less, or raise --kv-memory",
            )
        return limit

    def _longest_answer(self, prompt: int, options: GenerationOptions, choices: int, score: bool) -> int:
        """As many tokens as the server's own limits allow."""
        longest = MAX_NEW_TOKENS
        if options.logprobs is not None:
            longest = min(longest, MAX_REPORTED // (choices * (options.logprobs + 1)) - score * prompt)
        if self._capacity.tokens < self._model.config.context:
            longest = min(longest, self._capacity.tokens - prompt + 1)
        return max(1, longest)


def too_long(param: str, tokens: int, context: int, score: bool = False) -> ContextLengthError:
    advice = "a prompt is never cropped to be scored" if score else 'or set on_context_full to "slide"'
    return ContextLengthError(
        param, f"it has {tokens} tokens and the model's context is {context}; shorten it, {advice}"
    )


def is_batch(prompt: Any) -> bool:
    """Whether it is a list of prompts, and not one prompt's token ids."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def prompt_ids(model: ModelInfo, prompt: Any, with_bos: bool = True) -> list[int]:
    if isinstance(prompt, str):
        return _encode(model, prompt, with_bos)
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise InvalidRequestError("prompt", "must be text, or a list of one or more token ids")
    check_ids("prompt", prompt, model)
    return prompt


def _encode(model: ModelInfo, text: str, with_bos: bool) -> list[int]:
    if model.tokenizer is None:
        raise InvalidRequestError("prompt", "this model has no tokenizer, so give a list of token ids")
    try:
        ids = model.tokenizer.encode(text, with_bos)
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
