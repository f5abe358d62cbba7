"""The Python API: the server's engine, in your own process."""

import weakref
from collections.abc import Iterator
from os import PathLike
from typing import Any, Self, cast, overload

from pydantic import ValidationError

from gptserve.backends.settings import RunnerSettings
from gptserve.engine.admission import is_batch
from gptserve.engine.errors import validate
from gptserve.engine.options import GenerationOptions
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve.engine.startup import start_engine
from gptserve_model.errors import GptserveError, describe
from gptserve_model.importing.settings import ImportSettings

Prompt = str | list[int]


class LanguageModel:
    """Safe to share between threads, whose requests are batched together."""

    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        try:
            names = settings.keys() & ImportSettings.model_fields.keys()
            importing = ImportSettings(**{name: settings.pop(name) for name in names})
            checked = RunnerSettings(**settings)
        except ValidationError as error:
            raise GptserveError(describe(error)) from None
        self._engine = start_engine(model, importing, checked, max_queue=None)
        self._finalizer = weakref.finalize(self, self._engine.close)

    @property
    def backend(self) -> str:
        """`cuda`, `cpu` or `reference`."""
        return self._engine.runner.backend

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """The answer to a prompt, or the answers to a list of prompts. The options are `/generate`'s."""
        many = is_batch(prompt)
        requests = self._prepare(prompt if many else [prompt], options)
        try:
            self._engine.submit(*requests)
            answers = [cast(Completion, next(self._engine.follow(r, streaming=False))) for r in requests]
        finally:
            for request in requests:
                self._engine.cancel(request)
        return answers if many else answers[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Delta]:
        """Deltas as they come; the last is a Completion. Leaving the loop early stops the work."""
        return self._stream(*self._prepare([prompt], options))

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompts: list[Any], options: dict[str, Any]) -> list[Request]:
        checked = validate(GenerationOptions, options)
        return [self._engine.prepare(prompt, checked) for prompt in prompts]

    def _stream(self, request: Request) -> Iterator[Delta]:
        self._engine.submit(request)
        yield from self._engine.follow(request, streaming=True)
