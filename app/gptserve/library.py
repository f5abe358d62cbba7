"""The Python API: the server's engine, in your own process."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from gptserve.engine.admission import is_batch
from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.parts import ChatCompletion, Part
from gptserve.engine.chat.turns import Turn, prepare_chat
from gptserve.engine.embedding import EmbeddingOptions
from gptserve.engine.engine import Engine
from gptserve.engine.errors import validate
from gptserve.engine.options import GenerationOptions
from gptserve.engine.outbox import merged
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve.hosting.arguments import read_arguments
from gptserve.hosting.settings import EngineSettings
from gptserve.hosting.startup import start_engine

Prompt = str | list[int]
Messages = str | list[dict[str, Any]]
Piece = TypeVar("Piece")


class Stream(Generic[Piece]):
    """The pieces of one answer. Work begins at the first read.

    A plain generator that is held in a variable never learns that a `for` loop has left it. So each
    loop gets a generator of its own, which suspends the work when Python drops it. Reading on resumes it.
    """

    def __init__(self, engine: Engine, request: Request, pieces: Generator[Piece, None, None]) -> None:
        self._engine, self._request, self._pieces = engine, request, pieces
        self._suspended = False

    def __iter__(self) -> Iterator[Piece]:
        try:
            while (piece := next(self, None)) is not None:
                yield piece
        finally:
            self._suspended = True
            self._engine.suspend(self._request)

    def __next__(self) -> Piece:
        if self._suspended:
            self._suspended = False
            self._engine.resume(self._request)
        return next(self._pieces)

    def close(self) -> None:
        """End the answer for good, as dropping the stream does."""
        self._pieces.close()


class LanguageModel:
    """A loaded model. It is safe to share between threads, whose requests are batched together."""

    def __init__(self, model: object = None, **settings: Any) -> None:
        self._engine = start_engine(*read_arguments(model, settings, EngineSettings), max_queue=None)
        self._finalizer = weakref.finalize(self, self._engine.close)

    @property
    def backend(self) -> str:
        """`cuda`, `cpu`, `reference` or `module`."""
        return self._engine.runner.backend

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """The answer to a prompt, or the answers to a list of prompts. The options are `/generate`'s."""
        many = is_batch(prompt)
        answers = self._run(self._prepare(prompt if many else [prompt], options))
        return answers if many else answers[0]

    def stream(self, prompt: Prompt, **options: Any) -> Stream[Delta]:
        """Deltas as they come; the last is a Completion. Leaving the loop early stops the work."""
        (request,) = self._prepare([prompt], options)
        return Stream(self._engine, request, self._stream(request))

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Any
    ) -> ChatCompletion: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Any
    ) -> Stream[Part | ChatCompletion]: ...

    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Any
    ) -> ChatCompletion | Stream[Part | ChatCompletion]:
        """The assistant's turn after messages in OpenAI's shape, or after one text of the user's.

        The options are those of `generate`, and a chat's own, such as `tools` and `reasoning_effort`.
        With `stream`, the turn's parts come as they are written, and then the whole turn.
        """
        own = {name: options.pop(name, None) for name in ConversationFields.model_fields}
        own["messages"] = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        conversation = validate(
            ConversationFields, {name: one for name, one in own.items() if one is not None}
        )
        (turn,) = prepare_chat(self._engine, conversation, validate(GenerationOptions, options))
        if stream:
            return Stream(self._engine, turn.request, self._stream_turn(turn))
        (answer,) = self._run([turn.request])
        return turn.splitter.whole(answer)

    def embed(self, text: Prompt | list[str] | list[list[int]], **options: Any) -> NDArray[np.float32]:
        """The vector of a text, or [texts, features] for a list. The options are `/v1/embeddings`'."""
        requests = self._engine.prepare_embeddings(text, validate(EmbeddingOptions, options))
        self._run(requests)
        vectors = [request.embedding.vector for request in requests if request.embedding]
        return np.stack(vectors) if is_batch(text) else vectors[0]

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a loaded model cannot be sent to another process; call gptserve.load() there")

    def _prepare(self, prompts: list[Any], options: dict[str, Any]) -> list[Request]:
        checked = validate(GenerationOptions, options)
        return [self._engine.prepare(prompt, checked) for prompt in prompts]

    def _run(self, requests: list[Request]) -> list[Completion]:
        try:
            self._engine.submit(*requests)
            return [self._engine.wait_for(request) for request in requests]
        finally:
            for request in requests:
                self._engine.cancel(request)

    def _stream(self, request: Request) -> Generator[Delta, None, None]:
        self._engine.submit(request)
        yield from self._engine.follow(request)

    def _stream_turn(self, turn: Turn) -> Generator[Part | ChatCompletion, None, None]:
        deltas: list[Delta] = []
        parts: list[Part] = []
        with closing(self._stream(turn.request)) as stream:
            for delta in stream:
                deltas.append(delta)
                parts += (new_parts := turn.splitter.split(delta))
                yield from new_parts
        answer = merged(deltas)
        assert isinstance(answer, Completion)
        yield turn.splitter.gathered(parts, answer)
