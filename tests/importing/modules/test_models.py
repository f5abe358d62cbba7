import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gptserve
from gptserve_model.config import GenerationDefaults
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.modules.adopting import language_module
from gptserve_model.importing.modules.models import model_of
from gptserve_model.model import Model
from tests.importing.modules import classes
from tests.importing.modules.classes import CONTEXT, built
from tests.support.modules import graphless, stack


def model_for(kind):
    return model_of("mine", language_module(built(kind), CONTEXT), None, GenerationDefaults())


@pytest.mark.parametrize("kind", [kind for kind in classes.CONVENTIONS if kind is not classes.OnlyLast])
def test_a_convention_does_not_cost_a_module_its_graph(kind):
    assert isinstance(model_for(kind), Model)


@pytest.mark.parametrize(("kind", "operation"), [(classes.Recurrent, "lstm"), (classes.OnlyLast, "forward")])
def test_a_module_with_no_graph_says_where_and_why(kind, operation):
    assert re.search(rf"`{operation}` at \S+classes.py:\d+", model_for(kind).reason)


def test_a_module_with_no_graph_is_served_although_it_keeps_activations_in_an_object():
    class Remembering(graphless.RunningMean):
        def __init__(self):
            super().__init__()
            self.notes = SimpleNamespace()

        def forward(self, x):
            self.notes.last = x
            return super().forward(x)

    module = stack.Stack(Remembering, nn.Identity).eval()
    with gptserve.load(module, context=stack.CONTEXT) as model:
        assert model.backend == "module"
        answer = model.generate([1, 2], max_tokens=1, temperature=0)
    assert list(answer.token_ids) == [module(torch.tensor([[1, 2]]))[0, -1].argmax()]


def test_a_head_tied_to_an_embedding_with_a_max_norm_is_served_as_once_every_token_was_read():
    module = stack.Stack(layers=1).eval()
    module.tokens.max_norm, module.head.weight = 1.0, module.tokens.weight
    model = model_of("mine", language_module(module, stack.CONTEXT), None, GenerationDefaults())
    assert module.tokens.weight.norm(dim=1).min() > 1
    module.tokens(torch.arange(stack.VOCABULARY))
    ids = torch.tensor([[4, 5, 6]])
    torch.testing.assert_close(Interpreter(model.graph, model.weights, ids).logits(), module(ids))
