"""The same application as a Ray Serve deployment: `serve run gptserve.ray_serve:build model=...`."""

import gc
import logging
import os
from contextlib import ExitStack
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray import serve

from gptserve.api.app import create_app
from gptserve.api.observability.logs import logging_to_stderr
from gptserve.api.settings import ServerSettings, variables
from gptserve.hosting.startup import open_catalog
from gptserve_model.errors import GptserveError, describe
from gptserve_model.importing.settings import ImportSettings

RAYS_OWN = {"host", "port"}


class Scaling(BaseModel):
    model_config = ConfigDict(extra="forbid")

    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(4, ge=1)
    target_ongoing_requests: float = Field(16, gt=0)
    upscale_delay_s: float = Field(10, ge=0)
    downscale_delay_s: float = Field(600, ge=0)


@serve.ingress()
class Replica:
    def __init__(self, model: str | None, settings: ServerSettings, importing: ImportSettings) -> None:
        self._settings, self._open = settings, ExitStack()
        log = logging.getLogger("gptserve")
        log.setLevel(logging.INFO)
        log.propagate = False
        self._open.enter_context(logging_to_stderr(settings.log_format == "json", log))
        self._catalog = self._open.enter_context(open_catalog(model, importing, settings, settings.max_queue))
        gc.freeze()

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._catalog, self._settings)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        for engine in self._catalog.running():
            engine.fail_if_stalled()
        if self._catalog.failed:
            raise GptserveError("the engine failed; the cause is in this replica's log")

    def __del__(self) -> None:
        self._open.close()


def build(arguments: dict[str, Any]) -> serve.Application:
    """Takes `model`, the fields of `Scaling`, and the options of `gptserve serve` or their variables."""
    kinds = (ServerSettings, ImportSettings)
    found = {"model": os.environ.get("GPTSERVE_MODEL") or None} | variables(kinds[0]) | variables(kinds[1])
    from_variables = {name: value for name, value in found.items() if name not in RAYS_OWN}
    given: dict[str, Any] = {"threads": 1} | from_variables | arguments
    if theirs := given.keys() & RAYS_OWN:
        raise GptserveError(f"{min(theirs)}: Ray's proxy does the listening; set it in Ray's http_options")
    model = given.pop("model", None)
    try:
        settings = ServerSettings(**{name: given.pop(name) for name in given.keys() & kinds[0].model_fields})
        importing = ImportSettings(**{name: given.pop(name) for name in given.keys() & kinds[1].model_fields})
        scaling = Scaling(**given)
    except ValidationError as error:
        raise GptserveError(describe(error)) from None

    deployment = serve.deployment(
        name="gptserve",
        autoscaling_config=scaling.model_dump(),
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": int(settings.device == "cuda")},
        # More than the engine takes, so that an overload gets our 429 and not an endless wait in Ray's queue.
        max_ongoing_requests=2 * (settings.max_batch + settings.max_queue),
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )(Replica)
    return deployment.bind(model, settings, importing)
