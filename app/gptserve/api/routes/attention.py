"""`/attention`: where each token looks."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, SkipValidation

from gptserve.api.errors import ERROR_RESPONSES, to_json
from gptserve.api.intake.body import body_schema, read_body, use_engine, workrooms
from gptserve.engine.admission import prompt_ids
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError, UnavailableError

router = APIRouter(responses=ERROR_RESPONSES)
MAX_TOKENS, MAX_VALUES = 512, 2_000_000


class AttentionBody(BaseModel):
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
    text = await workrooms(http).maps.run(http, lambda: _as_json(engine, body))
    return Response(text, media_type="application/json")


def _as_json(engine: Engine, body: AttentionBody) -> str:
    model, config = engine.model, engine.model.config
    ids = prompt_ids(model, body.prompt)
    layers, heads = body.layers or list(range(config.layers)), body.heads or list(range(config.heads))
    for param, chosen, count in (("layers", layers, config.layers), ("heads", heads, config.heads)):
        if max(chosen) >= count or len(set(chosen)) < len(chosen):
            raise InvalidRequestError(param, f"they must be distinct, and from 0 to {count - 1}")
    if len(ids) > (most := min(MAX_TOKENS, config.context)):
        raise InvalidRequestError("prompt", f"it has {len(ids)} tokens, and a map takes at most {most}")
    if len(layers) * len(heads) * len(ids) ** 2 > MAX_VALUES:
        raise InvalidRequestError(
            "prompt", f"the maps would hold over {MAX_VALUES} values; choose layers or heads"
        )

    maps = engine.attention_maps(ids, layers, heads).astype(float).round(7)
    if not (maps >= 0).all():
        raise UnavailableError("the model's attention is not finite")
    # A row at a time, since encoding holds the GIL.
    rows = [[",".join(to_json(row.tolist()) for row in head) for head in layer] for layer in maps]
    nested = ",".join("[" + ",".join(f"[{head}]" for head in layer) + "]" for layer in rows)
    tokens = [model.tokenizer.label(id_) if model.tokenizer else str(id_) for id_ in ids]
    return f'{{"tokens":{to_json(tokens)},"token_ids":{to_json(ids)},"attention":[{nested}]}}'
