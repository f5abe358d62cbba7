"""`/attention`: where each token looks."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, SkipValidation

from gptserve.api.app_state import app_state
from gptserve.api.errors import to_json
from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import use_engine
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.engine.admission import prompt_ids
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError, UnavailableError

router = APIRouter(responses=ERROR_RESPONSES)

# These were set by hand. A map grows with the square of its tokens, and this many values are 20 MB of JSON.
MAX_TOKENS = 512
MAX_VALUES = 2_000_000


class AttentionBody(BaseModel):
    """A prompt, and the layers and heads whose attention maps are wanted."""

    model_config = ConfigDict(extra="forbid")

    prompt: SkipValidation[str | list[int]]
    layers: list[NonNegativeInt] | None = Field(
        None, min_length=1, fail_fast=True, description="By default, all."
    )
    heads: list[NonNegativeInt] | None = Field(
        None, min_length=1, fail_fast=True, description="By default, all."
    )
    model: str | None = None


@router.post("/attention", openapi_extra=body_schema(AttentionBody, {"prompt": "ROMEO:", "layers": [0]}))
async def attention(http: Request) -> Response:
    """`{"tokens", "attention"}`, where attention is [layer][head][query][key]."""
    body = await read_body(http, AttentionBody)
    engine = use_engine(http, body.model, any_name=False)
    text = await app_state(http.scope).executors.attention_maps.run(http, lambda: _as_json(engine, body))
    return Response(text, media_type="application/json")


def _chosen(param: str, given: list[int] | None, count: int) -> list[int]:
    if given and (max(given) >= count or len(set(given)) < len(given)):
        raise InvalidRequestError(param, f"they must be distinct, and from 0 to {count - 1}")
    return given or list(range(count))


def _as_json(engine: Engine, body: AttentionBody) -> str:
    model, graph = engine.model, engine.runner.graph
    head_counts = [layer.heads for layer in graph.layers.values()] if graph else []
    if not head_counts:
        reason = "has no attention" if graph else "runs on the module backend, which cannot see its attention"
        raise InvalidRequestError("model", f"it {reason}")
    ids = prompt_ids(model, body.prompt)
    layers = _chosen("layers", body.layers, len(head_counts))
    heads = _chosen("heads", body.heads, min(head_counts[layer] for layer in layers))
    most = min(MAX_TOKENS, model.context)
    if len(ids) > most:
        raise InvalidRequestError("prompt", f"it has {len(ids)} tokens, and a map takes at most {most}")
    if len(layers) * len(heads) * len(ids) ** 2 > MAX_VALUES:
        raise InvalidRequestError(
            "prompt", f"the maps would hold over {MAX_VALUES} values; choose layers or heads"
        )

    maps = engine.attention_maps(ids, layers, heads).astype(float).round(7)
    if not (maps >= 0).all():
        raise UnavailableError("the model's attention is not finite")
    # It is encoded a row at a time, since the encoder holds the GIL for a whole call.
    rows = [[",".join(to_json(row.tolist()) for row in head) for head in layer] for layer in maps]
    nested = ",".join("[" + ",".join(f"[{head}]" for head in layer) + "]" for layer in rows)
    tokens = [model.tokenizer.label(id_) if model.tokenizer else str(id_) for id_ in ids]
    return f'{{"tokens":{to_json(tokens)},"token_ids":{to_json(ids)},"attention":[{nested}]}}'
