"""The Python API: the server's engine, in your own process."""

import weakref
from collections.abc import Generator, Iterator
from typing import Any, NoReturn, Self, overload

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.settings import RunnerSettings
from gptserve.engine.admission import is_batch
from gptserve.engine.embedding import EmbeddingOptions
from gptserve.engine.engine import Engine
from gptserve.engine.errors import validate
from gptserve.engine.options import GenerationOptions
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve.hosting.arguments import read_arguments
from gptserve.hosting.startup import start_engine

Prompt = str | list[int]


class Stream:
    """The deltas of one answer. Work begins at the first read.

    A plain generator that is held in a variable never learns that a `for` loop has left it. So each
    loop gets a generator of its own, which suspends the work when Python drops it. Reading on resumes it.
    """

    def __init__(self, engine: Engine, request: Request, deltas: Generator[Delta, None, None]) -> None:
        self._engine, self._request, self._deltas = engine, request, deltas
        self._suspended = False

    def __iter__(self) -> Iterator[Delta]:
        try:
            while (delta := next(self, None)) is not None:
                yield delta
        finally:
            self._suspended = True
            self._engine.suspend(self._request)

    def __next__(self) -> Delta:
        if self._suspended:
            self._suspended = False
            self._engine.resume(self._request)
        return next(self._deltas)

    def close(self) -> None:
        """End the answer for good, as dropping the stream does."""
        self._deltas.close()


class LanguageModel:
    """A loaded model. It is safe to share between threads, whose requests are batched together."""

    def __init__(self, model: object = None, **settings: Any) -> None:
        self._engine = start_engine(*read_arguments(model, settings, RunnerSettings), max_queue=None)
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

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Deltas as they come; the last is a Completion. Leaving the loop early stops the work."""
        (request,) = self._prepare([prompt], options)
        return Stream(self._engine, request, self._stream(request))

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
