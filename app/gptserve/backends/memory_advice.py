"""Turns running out of device memory at start-up into a message that names the option to change."""

from collections.abc import Iterator
from contextlib import contextmanager

from gptserve_model.errors import GptserveError

FOR_WEIGHTS = "the weights; choose a 16-bit --dtype, or --device cpu"
FOR_POOL = "the KV cache; lower --kv-memory"
FOR_BUFFERS = "a step's buffers; lower --max-batch or --kv-memory"


@contextmanager
def if_memory_runs_out(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's allocator, the driver and Triton each raise their own kind
        if "out of memory" not in str(error).lower():
            raise
        raise GptserveError(f"the GPU has too little free memory for {advice}") from None
