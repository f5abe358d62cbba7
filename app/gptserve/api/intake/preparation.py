"""From a parsed body to engine requests: finds the engine, scopes the prefix cache and picks a thread."""

import json
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Request

from gptserve.api.app_state import app_state
from gptserve.api.intake.cache_scope import cache_scope
from gptserve.api.intake.executors import INLINE_BYTES
from gptserve.api.intake.options import ServedFields
from gptserve.api.request_state import request_bytes, request_state
from gptserve.engine.engine import Engine

Options = TypeVar("Options", bound=ServedFields)
Result = TypeVar("Result")


def use_engine(http: Request, name: str | None, any_name: bool) -> Engine:
    """`Catalog.use`, for as long as the response lasts."""
    catalog = app_state(http.scope).catalog
    return request_state(http.scope).resources.enter_context(catalog.use(name, any_name))


async def prepare_requests(
    http: Request,
    engine: Engine,
    body: Options,
    prepare: Callable[[Engine, Options], Result],
    chat: bool = False,
) -> Result:
    """Call `prepare` with the body, salted so that it shares the prefix cache only within its scope.

    Tokenizing a long prompt, rendering a chat or compiling a grammar must not hold up other streams.
    """
    engine.check_queue(1)  # An overloaded server should spend nothing on what it will refuse.
    app = app_state(http.scope)
    salt = json.dumps([*body.cache_keys, *cache_scope(http, app.settings)])
    job = partial(prepare, engine, body.model_copy(update={"cache_salt": salt}))
    if chat:
        return await app.executors.run_chat(http, engine.model.name, job)
    is_long = request_bytes(http.scope) * body.choices_per_prompt > INLINE_BYTES
    return await app.executors.run_by_size(http, job, slow=is_long or body.may_compile_grammar)
