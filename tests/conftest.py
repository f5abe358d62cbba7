import os

import pytest

# Two test workers share the cores, and torch's threads would spin while they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["reference", "cpu", CUDA])
def backend(request):
    return request.param
