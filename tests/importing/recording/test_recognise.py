"""The passes together, on graphs that they were not written for."""

import pytest
import torch

from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.recording.recognising.recognise import recognise
from tests.support import graphs, models


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_keeps_its_logits(seed):
    model = graphs.random_model(seed)
    tokens = graphs.random_tokens(model, 2, 30)
    expected = Interpreter(model.graph, model.weights, tokens).logits()
    logits = Interpreter(*recognise(model.graph, model.weights), tokens).logits()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [models.BIASES, models.LLAMA | {"kv_heads": 2, "qk_norm": True}])
def test_the_graph_of_a_config_is_already_recognised(options):
    model = models.random_model(**options)
    assert recognise(model.graph, model.tensors())[0] == model.graph
