"""A request in another API's shape, and its way into chat."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from fastapi import Request
from pydantic import AliasChoices, Field

from gptserve.api.app_state import app_state
from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import use_engine
from gptserve.api.routes.openai.body import CHOICES_NAMES, ChatLimit, OpenAiBody
from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.turns import Turn, prepare_chat
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError, validate
from gptserve.engine.options import NO_LIMIT

Json = dict[str, Any]
# Neither API has these fields of chat, so they are read from a request's extra ones.
TEMPLATE_FIELDS = ("chat_template_kwargs", "documents", "add_generation_prompt", "continue_final_message")


class TranslatedBody(OpenAiBody):
    """Takes all of chat's options for sampling. A subclass translates its own fields into chat's."""

    OWN_NAMES: ClassVar[dict[str, str]]  # It maps a field of chat to the one that an error should name.

    n: int = Field(
        1, ge=1, le=1, validation_alias=AliasChoices(*CHOICES_NAMES), description="This API has one answer."
    )
    max_new_tokens: ChatLimit = NO_LIMIT

    @abstractmethod
    def chat_fields(self) -> Json:
        """The conversation, as the fields of a chat completion. One that is None is left out."""

    @abstractmethod
    def answer_schema(self) -> Json | None:
        """The JSON Schema that this API's own field gives for the answer."""

    def option_changes(self) -> Json:
        """The engine's options that this API's other fields stand for."""
        return {}

    def prepare(self, engine: Engine) -> tuple[Turn, Self]:
        """The turn, and this body in the engine's terms. It waits for the template."""
        with self._errors_in_own_names():
            options = self.resolved(**self.option_changes())
            schema = self.answer_schema()
            if schema is not None:
                if options.has_grammar:
                    raise InvalidRequestError("json_schema", "give only one schema or regex for the answer")
                options = options.model_copy(update={"json_schema": schema})
            (turn,) = prepare_chat(engine, self._conversation(), options)
        return turn, options

    def prompt_length(self, engine: Engine) -> int:
        """The length of the prompt, whether or not it fits the context."""
        with self._errors_in_own_names():
            return len(self._conversation().chat_prompt(engine.chat).ids)

    def _conversation(self) -> ConversationFields:
        extra = self.model_extra or {}
        fields = {name: value for name, value in self.chat_fields().items() if value is not None}
        fields |= {name: extra[name] for name in TEMPLATE_FIELDS if extra.get(name) is not None}
        return validate(ConversationFields, fields)

    @contextmanager
    def _errors_in_own_names(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            is_own_name = error.param == "json_schema" and self.json_schema is not None
            if error.param not in self.OWN_NAMES or is_own_name:
                raise
            raise type(error)(self.OWN_NAMES[error.param], error.problem) from None


async def count_tokens(http: Request, kind: type[TranslatedBody]) -> int:
    """Read a request, and give the length of its prompt."""
    body = await read_body(http, kind)
    engine = use_engine(http, body.model, any_name=True)
    executors = app_state(http.scope).executors
    return await executors.run_chat(http, engine.model.name, lambda: body.prompt_length(engine))


def unsupported_kind(param: str, what: str, value: Any, supported: str) -> InvalidRequestError:
    """The error for an item, a block or a tool of a type that this server cannot take."""
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str):
        return InvalidRequestError(param, f"the {what} must be an object with a type; use {supported}")
    return InvalidRequestError(param, f"the {what} type {kind!a:.60} is not supported; use {supported}")


def required(param: str, value: Json, name: str, kind: type = str) -> Any:
    """A field that an item, a block or a tool must have."""
    if not isinstance(value.get(name), kind):
        form = {"str": "a string", "dict": "an object", "list": "a list"}[kind.__name__]
        raise InvalidRequestError(param, f"{value.get('type') or 'each one'!s:.60} needs {name}, as {form}")
    return value[name]
