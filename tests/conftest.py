import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def always_guess(monkeypatch):
    """Speculation as far as there is room, whatever the model's size and whatever the clock says."""
    from gptserve.backends.cpu import runner
    from gptserve.engine.lookahead.speculation import Speculator
    from gptserve.engine.lookahead.speculation_policy import StepCost

    monkeypatch.setattr(runner, "DRAFT_PARAMETERS", 0)
    monkeypatch.setattr(runner, "RUN_WORK", 0)
    monkeypatch.setattr(StepCost, "price_of_a_guess", lambda *_: 0.001)
    monkeypatch.setattr(Speculator, "_worth_drafting", lambda *_: True)
    monkeypatch.setattr(
        Speculator, "_draft_length", lambda self, _, room: (min(room, 4) if self._draft else 0, 0.0)
    )


@pytest.fixture(params=["reference", "cpu", CUDA])
def backend(request):
    return request.param
