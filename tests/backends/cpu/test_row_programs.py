"""Single steps of a row program, on the values that random graphs keep away from."""

import itertools
import math
from typing import get_args

import numpy as np
import pytest
import torch

from gptserve_model.config import GenerationDefaults
from gptserve_model.graph import operations as ops
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.functions import FUNCTIONS
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.model import Model
from tests.support.running import all_logits, open_runner

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 0.5, -0.5, 1.5, 2.5, -1.0, 3.0, 1e30, -1e30, 2.0**31, 2.0**63]
SIZES = torch.cat([torch.logspace(-37, 38, 1500), torch.linspace(0, 12, 2500), torch.linspace(80, 110, 200)])


class Case:
    """A graph whose logits are whatever a test computes."""

    def __init__(self):
        self.builder, self.weights = GraphBuilder(context=1), {}
        self.add, self.token = self.builder.add, self.builder.add(ops.Tokens(()))

    def table(self, values):
        name = str(len(self.weights))
        self.weights[name] = values
        return self.builder.declare(name, values.shape, trainable=False)

    def data(self, values):
        """A tensor may hold no NaN, so these are quotients. They are looked up, and so are not folded."""
        x = torch.as_tensor(values)[None]
        parts = torch.where(x.isfinite(), x, x.nan_to_num().sign()), x.isfinite().float()
        return self.builder.apply("div", *[self.add(ops.Lookup((self.token,), self.table(p))) for p in parts])

    def results(self, *nodes):
        """What the backend computes, and what the interpreter does."""
        logits = self.builder.join(nodes)
        graph = self.builder.finish(logits, logits)
        model = Model(
            "case", graph, {name: self.weights[name] for name in graph.tensors}, None, GenerationDefaults()
        )
        with open_runner(model, threads=1) as runner:
            return all_logits(runner, [0])[0], Interpreter(graph, model.weights, torch.tensor([0])).logits()[
                0
            ]


@pytest.mark.parametrize("function", get_args(ops.Unary))
def test_a_function_is_accurate_over_its_whole_range(function):
    case, x = Case(), torch.cat([SIZES, -SIZES, torch.tensor(SPECIAL)])
    result, _ = case.results(case.builder.apply(function, case.data(x)))
    np.testing.assert_allclose(result, FUNCTIONS[function](x.double()).float(), rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize("function", ops.ACTIVATIONS)
def test_an_activation_is_accurate_over_its_whole_range(function):
    """As in torch's float32, the vanishing side is accurate only in absolute terms."""
    case, x = Case(), torch.cat([SIZES, -SIZES, torch.tensor([math.nan, math.inf])])
    result, _ = case.results(case.builder.apply(function, case.data(x)))
    np.testing.assert_allclose(result, FUNCTIONS[function](x.double()).float(), rtol=1e-6, atol=4e-7)


@pytest.mark.parametrize("function", [*get_args(ops.Binary), "where"])
def test_infinities_and_nan_meet_as_in_torch(function):
    case, columns = Case(), zip(*itertools.product(SPECIAL, repeat=ops.ARITY[function]), strict=True)
    np.testing.assert_array_equal(*case.results(case.builder.apply(function, *map(case.data, columns))))


@pytest.mark.parametrize("size", [1, 2, 7, 14])
def test_routes_and_maxima_rank_nan_as_torch_does(size):
    case = Case()
    x = case.data(np.random.default_rng(size).choice(np.float32(SPECIAL), 14 * 20))
    routes = [case.add(ops.Route((x,), size, count)) for count in {1, min(3, size), size}]
    np.testing.assert_array_equal(*case.results(*routes, case.add(ops.Reduce((x,), "max", size))))


def test_every_index_is_clamped():
    case, values = Case(), torch.arange(12.0).view(4, 3)
    x, experts = case.data([1.0, 2.0, 3.0]), tuple(case.table(values * scale) for scale in (1, 2, 3))
    nodes = [case.add(ops.Gather((x, case.data(SPECIAL)), 3))]
    for index in (case.data([value]) for value in SPECIAL):
        nodes += [
            case.add(ops.Lookup((index,), case.table(values))),
            case.add(ops.ExpertLinear((x, index), experts)),
            case.add(ops.IntegerProgram((index,), (-1,), (ops.IntegerStep("add", 0, 1),))),
        ]
    np.testing.assert_array_equal(*case.results(*nodes))


@pytest.mark.parametrize("function", get_args(ops.IntegerFunction))
def test_integers_wrap_and_never_trap(function):
    case, nodes = Case(), []
    for pair in itertools.product([-(2**63), 2**63 - 1, -7, -1, 0, 1, 3], repeat=2):
        steps = ops.IntegerStep(function, 1, 2), ops.IntegerStep("remainder", 4, 3)
        nodes.append(case.add(ops.IntegerProgram((case.token,), (*pair, 9973), steps)))
    np.testing.assert_array_equal(*case.results(*nodes))
