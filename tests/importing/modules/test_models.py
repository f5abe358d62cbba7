import re

import pytest

from gptserve_model.config import GenerationDefaults
from gptserve_model.importing.modules.adopting import language_module
from gptserve_model.importing.modules.models import model_of
from gptserve_model.model import Model
from tests.importing.modules import classes
from tests.importing.modules.classes import CONTEXT, built


def model_for(kind):
    return model_of("mine", language_module(built(kind), CONTEXT), None, GenerationDefaults())


@pytest.mark.parametrize("kind", [kind for kind in classes.CONVENTIONS if kind is not classes.OnlyLast])
def test_a_convention_does_not_cost_a_module_its_graph(kind):
    assert isinstance(model_for(kind), Model)


@pytest.mark.parametrize(("kind", "operation"), [(classes.Recurrent, "lstm"), (classes.OnlyLast, "forward")])
def test_a_module_with_no_graph_says_where_and_why(kind, operation):
    assert re.search(rf"`{operation}` at \S+classes.py:\d+", model_for(kind).reason)
