"""Every backend agrees with the interpreter on random graphs."""

import numpy as np
import pytest
import torch

from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.weights import Converted
from tests.support.graphs import SEEDS, random_model, random_tokens
from tests.support.running import all_logits, interpreted, open_runner


@pytest.mark.parametrize("seed", SEEDS)
def test_float32_logits(seed, backend):
    model = random_model(seed)
    tokens = random_tokens(model, 30 if interpreted(backend) else model.graph.context)
    exact = Interpreter(model.graph, Converted(model.weights, torch.float64), tokens).logits().numpy()
    with open_runner(model, backend) as runner:
        np.testing.assert_allclose(all_logits(runner, tokens.tolist(), chunk=27), exact, atol=1e-4)
