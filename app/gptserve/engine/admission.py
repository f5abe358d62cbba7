"""Admission: tokenizes a prompt, and checks all that can be known of a request before its first token."""

from collections.abc import Collection
from typing import Any

from gptserve.backends.interface import Capacity
from gptserve.engine.decoding.answer import Answer, Prompt
from gptserve.engine.decoding.grammar.constraint import Constraint
from gptserve.engine.decoding.grammar.grammars import Grammars
from gptserve.engine.decoding.grammar.turn_grammars import turn_grammars
from gptserve.engine.decoding.sampler import end_ids
from gptserve.engine.embedding import Embedding, EmbeddingOptions
from gptserve.engine.errors import ContextLengthError, InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, NO_LIMIT, GenerationOptions
from gptserve.engine.request import Request
from gptserve_model.errors import TextError
from gptserve_model.info import ModelInfo

MAX_REPORTED_LOGPROBS = 200_000  # Writing more than this in one response would hold up other streams.


class Admission:
    """Turns a prompt and its options into requests that can run, or says why they cannot."""

    def __init__(self, model: ModelInfo, capacity: Capacity) -> None:
        self._model, self._capacity, self._grammars = model, capacity, Grammars(model)

    def prepare(self, prompt: Any, options: GenerationOptions, choices: int) -> list[Request]:
        """A request for each choice. The prompt is text, token ids or a ready `Prompt`."""
        model = self._model
        if not isinstance(prompt, Prompt):
            prompt = Prompt(prompt_ids(model, prompt))
        self._check_options(options)
        if options.allowed_token_ids and prompt.turn and prompt.turn.calls:
            raise InvalidRequestError("allowed_token_ids", "it cannot be combined with tools")
        limit = self._limit(prompt, options, choices)
        reported = choices * (limit + prompt.scored * len(prompt.ids))
        if options.logprobs is not None and reported * (options.logprobs + 1) > MAX_REPORTED_LOGPROBS:
            raise InvalidRequestError(
                "logprobs", f"tokens x (logprobs + 1) must be at most {MAX_REPORTED_LOGPROBS}"
            )

        grammar = turn = None
        if prompt.turn:
            turn = turn_grammars(self._grammars, prompt.turn, options)
        elif options.has_grammar:
            grammar = self._grammars.grammar(options.json_schema, options.regex, options.cache_salt)
        requests = []
        for choice in range(choices):
            own = Constraint(grammar) if grammar else None
            answer = Answer(model, prompt, options, limit, choice, own, turn)
            if (constraint := answer.sampler.constraint) and constraint.complete:
                answer.limit = 0  # Only the empty text matches it.
            requests.append(Request(prompt.ids, model.context, answer, options.cache_salt))
        return requests

    def prepare_embedding(self, given: Any, options: EmbeddingOptions, width: int) -> Request:
        """A request for one input, which is text or token ids, to a model whose hidden state is this wide."""
        model, room = self._model, self._capacity.tokens
        if options.dimensions and options.dimensions > width:
            raise InvalidRequestError("dimensions", f"this model's hidden state has only {width}")
        ids = _embedding_ids(model, given, options.add_special_tokens)
        if len(ids) > model.context:
            raise ContextLengthError(
                "input", f"it has {len(ids)} tokens and the model's context is {model.context}; split it"
            )
        if len(ids) > room:
            raise InvalidRequestError(
                "input",
                f"it has {len(ids)} tokens and the KV cache holds {room}; split it, or raise --kv-memory",
            )
        return Request(ids, model.context, Embedding(model, Prompt(ids), options, width), options.cache_salt)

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
        if options.has_grammar:
            raise InvalidRequestError("allowed_token_ids", "it cannot be combined with a schema or a regex")
        usable = model.tokenizer.ids.intersection(allowed) if model.tokenizer else frozenset(allowed)
        if not usable:
            raise InvalidRequestError("allowed_token_ids", "the tokenizer has none of them")
        if options.min_tokens and usable <= end_ids(model, options):
            raise InvalidRequestError("min_tokens", "each of allowed_token_ids ends the answer")

    def _limit(self, prompt: Prompt, options: GenerationOptions, choices: int) -> int:
        """The most tokens to generate."""
        length, context, limit = len(prompt.ids), self._model.context, options.max_new_tokens
        stops = (options.on_context_full or self._model.defaults.on_context_full) == "stop"
        if stops or prompt.scored:
            check_fits_context(prompt, context)
        if limit == NO_LIMIT:
            # An answer that slides has no natural end, so it gets as many tokens as the context holds.
            stops = options.on_context_full != "slide" and length <= context
            limit = min(max(context, options.min_tokens), self._longest_answer(prompt, options, choices))
        if stops:  # Harnesses ask for one token with a scored prompt, and drop the last entry unseen.
            limit = min(limit, max(context - length, prompt.scored))

        # The last new token is never fed back, so it needs no room.
        needed, room = min(length + max(0, limit - 1), context), self._capacity.tokens
        if (limit or prompt.scored) and needed > room:
            raise InvalidRequestError(
                prompt.field if min(length, context) > room else "max_new_tokens",
                f"the request needs KV cache for {needed} tokens and there is room for {room}; "
                "ask for less, or raise --kv-memory",
            )
        return limit

    def _longest_answer(self, prompt: Prompt, options: GenerationOptions, choices: int) -> int:
        """As many tokens as the server's own limits allow."""
        longest = MAX_NEW_TOKENS
        if options.logprobs is not None:
            reportable = MAX_REPORTED_LOGPROBS // (choices * (options.logprobs + 1))
            longest = min(longest, reportable - prompt.scored * len(prompt.ids))
        if self._capacity.tokens < self._model.context:
            longest = min(longest, self._capacity.tokens - len(prompt.ids) + 1)
        return max(1, longest)


def check_fits_context(prompt: Prompt, context: int) -> None:
    if len(prompt.ids) <= context:
        return
    advice = (
        "a prompt is never cropped to be scored" if prompt.scored else 'or set on_context_full to "slide"'
    )
    raise ContextLengthError(
        prompt.field,
        f"it has {len(prompt.ids)} tokens and the model's context is {context}; shorten it, {advice}",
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


def _embedding_ids(model: ModelInfo, given: Any, add_special_tokens: bool) -> list[int]:
    """A model that was trained for embeddings is read at the token with which its tokenizer ends a text."""
    if isinstance(given, str) and not given:
        raise InvalidRequestError("input", "an empty text has no embedding")
    try:
        ids = prompt_ids(model, given, add_special_tokens)
    except InvalidRequestError as error:
        raise InvalidRequestError("input", error.problem) from None
    if add_special_tokens and isinstance(given, str) and model.tokenizer:
        return ids + model.tokenizer.closing_ids
    return ids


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
    size = model.vocab_size
    if ids and (min(ids) < 0 or max(ids) >= size):
        raise InvalidRequestError(param, f"token ids must be from 0 to {size - 1}")
