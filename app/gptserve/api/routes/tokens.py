"""A model's tokenizer over HTTP, in the form that evaluation harnesses ask for."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator

from gptserve.api.app_state import app_state
from gptserve.api.errors import to_json
from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import use_engine
from gptserve.api.intake.unsupported import ON_CHAT, ON_TOKENIZE, refuse_unsupported
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.engine.admission import check_ids
from gptserve.engine.chat.conversation import MAX_MESSAGES, ConversationFields
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.chat.messages import Message
from gptserve_model.errors import TextError
from gptserve_model.info import ModelInfo
from gptserve_model.tokenizers.tokenizer import Tokenizer

router = APIRouter(responses=ERROR_RESPONSES)


class TokenizeBody(ConversationFields):
    """A `prompt`, or `messages` with the fields that chat takes beside them."""

    model_config = ConfigDict(extra="allow")

    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = Field(
        None,
        validation_alias=AliasChoices("add_special_tokens", "add_special"),
        description="Begin a prompt with BOS, if the tokenizer does. On by default.",
    )
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_dropped(cls, values: dict[str, Any]) -> dict[str, Any]:
        if (values.get("prompt") is None) == (not values.get("messages")):
            raise InvalidRequestError("prompt", "give either it or messages")
        refuse_unsupported(values, ON_TOKENIZE | (ON_CHAT if values.get("messages") else {}))
        return {name: value for name, value in values.items() if value is not None}


class DetokenizeBody(BaseModel):
    """Token ids to turn into text."""

    tokens: list[StrictInt] = Field(fail_fast=True)
    skip_special_tokens: bool | None = Field(None, description="Leave special tokens out. Off by default.")
    model: str | None = None


@router.post("/tokenize", openapi_extra=body_schema(TokenizeBody, {"prompt": "ROMEO:"}))
async def tokenize(http: Request) -> Response:
    """Text, or a conversation as chat renders it, to `{"tokens"}`."""
    body = await read_body(http, TokenizeBody)
    engine = use_engine(http, body.model, any_name=True)
    tokenizer = _tokenizer(engine.model)

    def encode() -> Response:
        if body.prompt is None:
            ids = body.chat_prompt(engine.chat).ids
        else:
            ids = tokenizer.encode(body.prompt, with_bos=body.add_special_tokens is not False)
        return Response(to_json({"tokens": ids, "count": len(ids)}), media_type="application/json")

    if body.messages:
        return await app_state(http.scope).executors.run_chat(http, engine.model.name, encode)
    try:
        return await app_state(http.scope).executors.run_by_size(http, encode)
    except TextError as error:
        raise InvalidRequestError("prompt", str(error)) from None


@router.post("/detokenize", openapi_extra=body_schema(DetokenizeBody, {"tokens": [30, 27]}))
async def detokenize(http: Request) -> dict[str, str]:
    """Token ids to `{"prompt"}`, with special tokens by name."""
    body = await read_body(http, DetokenizeBody)
    model = use_engine(http, body.model, any_name=True).model

    def decode() -> str:
        check_ids("tokens", body.tokens, model)
        tokenizer = _tokenizer(model)
        skipped = tokenizer.special_ids if body.skip_special_tokens else ()
        return tokenizer.decode([id_ for id_ in body.tokens if id_ not in skipped])

    return {"prompt": await app_state(http.scope).executors.run_by_size(http, decode)}


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request, model: str | None = None) -> dict[str, Any]:
    """The tokens that begin and end a text, and the chat template."""
    info = use_engine(http, model, any_name=True).model
    tokenizer = _tokenizer(info)
    defaults = info.defaults
    bos = None if defaults.bos_id is None else tokenizer.label(defaults.bos_id)
    eos = tokenizer.label(defaults.eos_ids[0]) if defaults.eos_ids else None
    return {
        "bos_token": bos if bos or eos else "\n",
        "eos_token": eos,
        "chat_template": defaults.chat_template,
    }


def _tokenizer(model: ModelInfo) -> Tokenizer:
    if model.tokenizer is None:
        raise InvalidRequestError("model", f"{model.name} has no tokenizer")
    return model.tokenizer
