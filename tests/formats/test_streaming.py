"""A file that is written tensor by tensor is the one that the safetensors library writes."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from gptserve_model.formats.checkpoint import write_safetensors
from gptserve_model.formats.streaming import DTYPE_NAMES, safetensors_chunks


def test_the_library_reads_every_dtype_and_layout(tmp_path):
    grid = torch.arange(15.0).view(3, 5)
    tensors = {str(dtype): grid.to(dtype) for dtype in DTYPE_NAMES}
    tensors |= {
        "transposed": grid.T,
        "column": grid[:, 2],
        "one": grid[1:2, 2],
        "tied": grid,
        "rows": grid[1:],
    }
    tensors |= {"scalar": grid[2, 2], "empty": grid[:0], "repeated": grid[0].expand(2, 5)}
    tensors['"雪"'] = torch.ones(3, requires_grad=True)
    metadata = {"text": 'a "line"\n\0雪🙂'}
    write_safetensors(tmp_path / "a", tensors, metadata)
    torch.testing.assert_close(load_file(tmp_path / "a"), tensors, rtol=0, atol=0)
    with safe_open(tmp_path / "a", "pt") as file:
        assert file.metadata() == metadata


def test_the_bytes_are_the_librarys_and_no_tensor_is_copied():
    tensors = {"a": torch.ones(3).bfloat16(), "b": torch.ones(2, 2)}
    chunks = list(safetensors_chunks(tensors, {"key": "value"}))
    tensors["b"] += 1
    assert b"".join(chunks) == save(tensors, {"key": "value"})
