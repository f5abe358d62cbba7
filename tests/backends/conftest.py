import numpy as np
import pytest


@pytest.fixture
def dot_in_order(monkeypatch):
    """In Triton's interpreter `dot` is BLAS, which rounds a row by its place. A GPU's does not."""

    def multiply_in_order(a, b, dtype):
        return (a[:, :, None].astype(dtype) * b.astype(dtype)).cumsum(axis=1)[:, -1]

    monkeypatch.setattr(np, "matmul", multiply_in_order)
