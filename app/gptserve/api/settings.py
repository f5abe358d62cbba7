"""The options of `gptserve serve`, each also a GPTSERVE_ environment variable."""

from pydantic import Field

from gptserve.backends.settings import RunnerSettings


class ServerSettings(RunnerSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    max_queue: int = Field(
        256, ge=0, description="Requests that may wait beyond the batch. The next gets a 429."
    )
    drain_seconds: float = Field(
        20.0, ge=0, le=3600, description="Time that requests get to finish at shutdown."
    )
