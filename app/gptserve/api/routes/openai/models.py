"""`/v1/models`, which Anthropic's API has too, in another shape."""

from typing import Any

from fastapi import APIRouter, Request

from gptserve.api.app_state import app_state
from gptserve.api.errors import speaks_anthropic
from gptserve.api.intake.preparation import use_engine
from gptserve.api.openapi import ERROR_RESPONSES
from gptserve_model.info import ModelInfo

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


@router.get("/models")
async def models(http: Request) -> dict[str, Any]:
    """The models that are being served. The first is the default."""
    engines = app_state(http.scope).catalog.current()
    data = [_describe(http, engine.model) for engine in engines]
    if not speaks_anthropic(http.scope):
        return {"object": "list", "data": data}
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"data": data, "has_more": False, "first_id": first, "last_id": last}


@router.get("/models/{name:path}")
async def model(name: str, http: Request) -> dict[str, Any]:
    return _describe(http, use_engine(http, name, any_name=True).model)


def _describe(http: Request, model: ModelInfo) -> dict[str, Any]:
    sizes = {"context": model.context, "layers": len(model.heads), "heads": min(model.heads, default=0)}
    ours = {"chat": bool(model.defaults.chat_template), "sampling": model.defaults.sampling.given, **sizes}
    if speaks_anthropic(http.scope):
        names = {"id": model.name, "display_name": model.name, "type": "model"}
        fields = {
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": model.context,
        }
        return {**names, **fields, **ours}
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "gptserve", **ours}
