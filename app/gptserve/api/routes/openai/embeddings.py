"""`/v1/embeddings`."""

import asyncio
import base64
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse
from pydantic import ConfigDict, Field, SkipValidation, model_validator
from pydantic_core import to_json as numbers_to_json

from gptserve.api.app_state import app_state
from gptserve.api.errors import to_json
from gptserve.api.intake.body import read_body
from gptserve.api.intake.options import ServedFields
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.intake.unsupported import ON_EMBEDDINGS, refuse_unsupported
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.api.streaming.dialect import Dialect
from gptserve.api.streaming.reply import Reply
from gptserve.engine.admission import is_batch
from gptserve.engine.embedding import EmbeddingOptions, Vector
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)

MAX_INPUTS = 2048  # This is OpenAI's own limit.
PIECE_BYTES = 1 << 18  # Writing this much of a body holds up other streams for about a millisecond.


class EmbeddingBody(ServedFields, EmbeddingOptions):
    """One input or several. Extra fields are ignored, unless they are known to change the vectors."""

    model_config = ConfigDict(extra="ignore")

    input: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        description="Text or token ids, or a list of such inputs."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="A list of numbers, or little-endian float32 in base64."
    )

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_dropped(cls, values: Any) -> Any:
        if isinstance(values, dict):
            refuse_unsupported(values, ON_EMBEDDINGS)
        return values


class EmbeddingDialect(Dialect):
    """A list of vectors. It may take a hundred megabytes, so it is written piece by piece as it is sent."""

    def __init__(self, model: str, requests: Sequence[Request], encoding_format: str) -> None:
        self._model, self._encoding_format = model, encoding_format
        self._embeddings = [request.embedding for request in requests if request.embedding]

    def whole(self, answers: Sequence[Completion]) -> Response:
        tokens = sum(answer.usage.prompt_tokens for answer in answers)
        usage = {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": sum(answer.usage.cached_tokens for answer in answers)},
        }
        return StreamingResponse(self._pieces(usage), media_type="application/json")

    def events(self, index: int, delta: Delta) -> list[object]:
        return []

    async def _pieces(self, usage: object) -> AsyncIterator[bytes]:
        piece = bytearray(b'{"object":"list","data":[')
        for index, embedding in enumerate(self._embeddings):
            vector = self._encoded(embedding.vector)
            piece += b'%b{"object":"embedding","index":%d,"embedding":%b}' % (
                b"," * bool(index),
                index,
                vector,
            )
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
                await asyncio.sleep(0)  # Sending to a quick reader never waits, so no other task would run.
        yield bytes(piece) + f'],"model":{to_json(self._model)},"usage":{to_json(usage)}}}'.encode()

    def _encoded(self, vector: Vector) -> bytes:
        if self._encoding_format == "base64":
            return b'"%b"' % base64.b64encode(vector.astype("<f4").tobytes())
        return numbers_to_json(vector.tolist())  # It writes floats several times as fast as `json` does.


@router.post("/embeddings", openapi_extra=body_schema(EmbeddingBody, {"input": ["ROMEO:", "JULIET:"]}))
async def embeddings(http: HttpRequest) -> Response:
    """The model's final hidden state for each input: the last token's, or the mean."""
    body = await read_body(http, EmbeddingBody)
    if is_batch(body.input) and len(body.input) > MAX_INPUTS:
        raise InvalidRequestError("input", f"it may list at most {MAX_INPUTS} inputs")
    if "pooling" not in body.model_fields_set:
        body = body.model_copy(update={"pooling": app_state(http.scope).settings.pooling})
    engine = use_engine(http, body.model, any_name=True)
    return await prepare_requests(http, engine, body, _reply)


def _reply(engine: Engine, body: EmbeddingBody) -> Response:
    requests = engine.prepare_embeddings(body.input, body)
    return Reply(engine, requests, EmbeddingDialect(engine.model.name, requests, body.encoding_format), False)
