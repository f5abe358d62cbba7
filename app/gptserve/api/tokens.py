"""A model's tokenizer over HTTP, in the form that evaluation harnesses ask for."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StrictInt

from gptserve.api.errors import ERROR_RESPONSES, to_json
from gptserve.api.intake import body_schema, read_body, use_engine, workrooms
from gptserve.engine.admission import check_ids
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo
from gptserve_model.tokenizer import Tokenizer

router = APIRouter(responses=ERROR_RESPONSES)


class TokenizeBody(BaseModel):
    prompt: str
    add_special_tokens: bool = Field(True, description="Begin with BOS, if the tokenizer does.")
    model: str | None = None


class DetokenizeBody(BaseModel):
    tokens: list[StrictInt] = Field(fail_fast=True)
    model: str | None = None


@router.post("/tokenize", openapi_extra=body_schema(TokenizeBody, {"prompt": "ROMEO:"}))
async def tokenize(http: Request) -> Response:
    """Text to `{"tokens"}`."""
    body = await read_body(http, TokenizeBody)
    tokenizer = _tokenizer(use_engine(http, body.model, any_name=True).model)

    def encode() -> str:
        ids = (
            tokenizer.encode(body.prompt)
            if body.add_special_tokens
            else tokenizer.encode_parts([body.prompt])[0]
        )
        return to_json({"tokens": ids, "count": len(ids)})

    try:
        return Response(await workrooms(http).by_size(http, encode), media_type="application/json")
    except TextError as error:
        raise InvalidRequestError("prompt", str(error)) from None


@router.post("/detokenize", openapi_extra=body_schema(DetokenizeBody, {"tokens": [30, 27]}))
async def detokenize(http: Request) -> dict[str, str]:
    """Token ids to `{"prompt"}`, with special tokens by name."""
    body = await read_body(http, DetokenizeBody)
    model = use_engine(http, body.model, any_name=True).model

    def decode() -> str:
        check_ids("tokens", body.tokens, model)
        return _tokenizer(model).decode(body.tokens)

    return {"prompt": await workrooms(http).by_size(http, decode)}


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request, model: str | None = None) -> dict[str, Any]:
    """The tokens that begin and end a text, and the chat template."""
    info = use_engine(http, model, any_name=True).model
    tokenizer, defaults = _tokenizer(info), info.defaults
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
