"""The same application as a Ray Serve deployment: `serve run gptserve.ray_serve:build model=...`."""

import gc
import logging
import sys
from contextlib import ExitStack
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray import serve

from gptserve.api.app import create_app
from gptserve.api.observability.logs import logging_to
from gptserve.api.settings import ServerSettings
from gptserve.api.variables import read_variables
from gptserve.hosting.lineup import open_catalog
from gptserve_model.errors import GptserveError, describe
from gptserve_model.importing.settings import ImportSettings

PROXY_OPTIONS = {"host", "port"}


class Scaling(BaseModel):
    """The settings of Ray's autoscaler, under Ray's own names."""

    model_config = ConfigDict(extra="forbid")

    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(4, ge=1)
    target_ongoing_requests: float = Field(16, gt=0)
    upscale_delay_s: float = Field(10, ge=0)
    downscale_delay_s: float = Field(600, ge=0)


@serve.ingress()
class Replica:
    """One process of the deployment, with its own engines behind the usual application."""

    def __init__(
        self, model: str | list[str] | None, settings: ServerSettings, importing: ImportSettings
    ) -> None:
        self._settings = settings
        self._resources = ExitStack()
        log = logging.getLogger("gptserve")
        log.setLevel(logging.INFO)
        log.propagate = False
        self._resources.enter_context(logging_to(sys.stderr.fileno(), settings.log_format == "json", log))
        catalog = open_catalog(model, importing, settings, settings.max_queue)
        self._catalog = self._resources.enter_context(catalog)
        gc.freeze()  # A full collection over torch's and Numba's objects would pause every stream.

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._catalog, self._settings)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        for engine in self._catalog.running():
            engine.fail_if_stalled()
        if self._catalog.failed:
            raise GptserveError("the engine failed; the cause is in this replica's log")

    def __del__(self) -> None:
        self._resources.close()


def build(arguments: dict[str, Any]) -> serve.Application:
    """Takes `model`, the fields of `Scaling`, and the options of `gptserve serve` or their variables."""
    if refused := arguments.keys() & PROXY_OPTIONS:
        raise GptserveError(f"{min(refused)}: Ray's proxy does the listening; set it in Ray's http_options")
    variables = {name: value for name, value in read_variables().items() if name not in PROXY_OPTIONS}
    given: dict[str, Any] = {"threads": 1} | variables | arguments
    model = given.pop("model", None)
    try:
        settings = ServerSettings(**_pop_fields(given, ServerSettings))
        importing = ImportSettings(**_pop_fields(given, ImportSettings))
        scaling = Scaling(**given)
    except ValidationError as error:
        raise GptserveError(describe(error)) from None

    deployment = serve.deployment(
        name="gptserve",
        autoscaling_config=scaling.model_dump(),
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": int(settings.device == "cuda")},
        # This is more than the engine takes, so that an overload gets our 429 and does not wait in Ray.
        max_ongoing_requests=2 * (settings.max_batch + settings.max_queue),
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )(Replica)
    return deployment.bind(model, settings, importing)


def _pop_fields(values: dict[str, Any], kind: type[BaseModel]) -> dict[str, Any]:
    return {name: values.pop(name) for name in kind.model_fields if name in values}
