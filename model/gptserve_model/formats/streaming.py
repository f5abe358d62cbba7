"""Makes a safetensors file one tensor at a time.

The library's `save` holds the file twice in memory. Its `save_file` makes a file of its own, which is
private to its owner, is not synced, and is left behind by a kill. Both refuse views, and tensors that share
memory.
"""

import json
from collections.abc import Iterator

import torch

from gptserve_model.deferred import bands, materialized
from gptserve_model.weights import Readable, Weights, read

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
WORD_BYTES = 8


def safetensors_chunks(
    tensors: Weights, metadata: dict[str, str], elements: Readable | None = None
) -> Iterator[bytes | memoryview]:
    """The header, and then each tensor's bytes. A contiguous tensor on the CPU is not copied.

    If `elements` gives them, `tensors` need have only shapes and precisions.
    """
    # The widest elements come first, so that every tensor is aligned when the file is mapped.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % WORD_BYTES)
    yield len(text).to_bytes(WORD_BYTES, "little") + text
    for name in names:
        dense = read(elements or tensors, name).detach().cpu().contiguous()
        # A single element counts as contiguous whatever its stride, which a view as bytes would refuse.
        for band in bands(dense.as_strided((dense.numel(),), (1,))):
            yield materialized(band).view(torch.uint8).numpy().data
