"""Compiles the GPU kernels for a chip that is not there, exactly as the runner would launch them.

A program of its own, because the tests' process runs Triton's interpreter. Prints a JSON line for each
distinct kernel. Usage: python -m tests.support.compile_kernels usual|unusual|deep CAPABILITY DTYPE...
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from gptserve.backends.cuda.linear import linear
from gptserve.backends.cuda.runner import CudaRunner
from gptserve.backends.cuda.tiles import Chip
from gptserve.backends.settings import RunnerSettings
from gptserve_model.graph.operations import Attention
from tests.support import graphs
from tests.support.models import BIASES, LLAMA, random_model

PROCESSORS = 24  # so that these small shapes get both narrow and wide tiles

# Between them: every epilogue, norm, position kind and activation; the largest tiles; and odd sizes.
WIDE = {"width": 256, "mlp_width": 1024, "layers": 1, "vocab_size": 2048}
USUAL = [
    {**WIDE, **BIASES, "head_size": 64, "activation": "gelu_tanh"},
    {**WIDE, **LLAMA, "head_size": 256, "heads": 4, "kv_heads": 1, "qk_norm": True},
    {**WIDE, "head_size": 128, "heads": 32, "kv_heads": 1, "activation": "gelu", "positions": "rotary"},
    {"width": 37, "heads": 3, "head_size": 7, "mlp_width": 51, "layers": 1, "vocab_size": 67}
    | {"norm_placement": "post", "final_norm": False, "activation": "relu", "positions": "none"},
    {**WIDE, **BIASES, "head_size": 64, "activation": "relu2"},
]


def usual():
    return [random_model(**options) for options in USUAL]


def unusual():
    """Every operation of a row program, every option of attention, experts, and a head of several tiles."""
    branches = [
        "activations",
        "unary",
        "binary",
        "steps",
        "selects",
        "lag",
        "integer_program",
        "reduce",
        "biased_experts",
    ]
    attention = ["gqa", "window", "soft_cap", "distance_bias", "sinks", "rotary", "lagged_keys", "head_gate"]
    return [
        graphs.random_model(0, branches + attention, layers=1),
        graphs.random_model(0, ["partial_rotary", "qk_norm", "value_size", "window"], layers=1),
        random_model(**LLAMA, heads=1, head_size=320, layers=1),
    ]


def deep():
    def with_windows(*windows):
        model, windows = random_model(positions="rotary", layers=len(windows)), iter(windows)
        nodes = [
            replace(n, window=next(windows)) if isinstance(n, Attention) else n for n in model.graph.nodes
        ]
        return replace(model, architecture=replace(model.graph, nodes=tuple(nodes)), weights=model.tensors())

    return [with_windows(None, None), with_windows(None, 16, 1, 23, None)]


def main(models, capability, *dtypes):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=int, get_current_stream=lambda _: 0
        )
    )
    seen = set()
    for dtype in dtypes:
        for number, model in enumerate({"usual": usual, "unusual": unusual, "deep": deep}[models]()):
            runner = CudaRunner(model, RunnerSettings(), "cpu", dtype, Chip(PROCESSORS, target.arch // 10))
            launches = [launch for bucket in runner.buckets for launch in bucket.launches]
            for launch in launches if models == "usual" else one_linear_of_each_kind(launches):
                binary = launch.kernel.warmup(grid=launch.grid, **launch.arguments)
                if binary.hash not in seen:
                    seen.add(binary.hash)
                    print(json.dumps({"model": number, **describe(binary, launch)}), flush=True)


def one_linear_of_each_kind(launches):
    """Random graphs have linear layers of dozens of sizes, and the usual models cover the tile shapes."""
    kinds = set()
    for launch in launches:
        if launch.kernel is linear:
            absent = tuple(name for name, value in launch.arguments.items() if value is None)
            if (kind := (absent, launch.arguments["weight"].dtype)) in kinds:
                continue
            kinds.add(kind)
        yield launch


def describe(binary, launch):
    ptx, layouts = binary.asm["ptx"], dict(re.findall(r"^(#\w+) = (.*)", binary.asm["ttgir"], re.M))
    summed = re.findall(r"\}\) : \(tensor<\d+x\d+xf32, (#\w+)>\)", binary.asm["ttgir"])
    fixed = {
        name: str(value.shape[1:] if hasattr(value, "shape") else value)
        for name, value in launch.arguments.items()
        if name not in ("ROWS", "COLUMNS", "num_stages")
    }
    return {
        "kernel": binary.name,
        "job": json.dumps([launch.kernel.cache_key, fixed]),  # Every tile shape of an operation has the same.
        "shared": binary.metadata.shared,
        "products": sorted(set(re.findall(r"\b(?:wg)?mma\.[\w.]+", ptx))),
        "sums": [layouts[name] for name in summed],  # how the threads divide each sum along a row
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
