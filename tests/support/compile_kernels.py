"""Compiles the GPU kernels for a chip that is not there, exactly as the runner would launch them.

A program of its own, because the tests' process runs Triton's interpreter. Prints a JSON line for each
distinct kernel. Usage: python -m tests.support.compile_kernels CAPABILITY DTYPE...
"""

import json
import re
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from gptserve.backends.cuda.runner import CudaRunner
from gptserve.backends.cuda.tiles import Chip
from gptserve.backends.settings import RunnerSettings
from tests.support.models import BIASES, LLAMA, random_model

PROCESSORS = 24  # so that these small shapes get both narrow and wide tiles

# Between them: every epilogue, norm, position kind and activation; the largest tiles; and odd sizes.
WIDE = {"width": 256, "mlp_width": 1024, "layers": 1, "vocab_size": 2048}
MODELS = [
    {**WIDE, **BIASES, "head_size": 64, "activation": "gelu_tanh"},
    {**WIDE, **LLAMA, "head_size": 256, "heads": 4, "kv_heads": 1, "qk_norm": True},
    {**WIDE, "head_size": 128, "heads": 32, "kv_heads": 1, "activation": "gelu", "positions": "rotary"},
    {"width": 37, "heads": 3, "head_size": 7, "mlp_width": 51, "layers": 1, "vocab_size": 67}
    | {"norm_placement": "post", "final_norm": False, "activation": "relu", "positions": "none"},
    {**WIDE, **BIASES, "head_size": 64, "activation": "relu2"},
]


def main(capability, *dtypes):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=int, get_current_stream=lambda _: 0
        )
    )
    seen = set()
    for dtype in dtypes:
        for options in MODELS:
            runner = CudaRunner(
                random_model(**options), RunnerSettings(), "cpu", dtype, Chip(PROCESSORS, target.arch // 10)
            )
            for launch in (launch for bucket in runner.buckets for launch in bucket.launches):
                binary = launch.kernel.warmup(grid=launch.grid, **launch.arguments)
                if binary.hash not in seen:
                    seen.add(binary.hash)
                    print(json.dumps(describe(binary, launch)), flush=True)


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
        "job": json.dumps([binary.name, fixed]),  # the same for every tile shape of one operation
        "shared": binary.metadata.shared,
        "products": sorted(set(re.findall(r"\b(?:wg)?mma\.[\w.]+", ptx))),
        "sums": [layouts[name] for name in summed],  # how the threads divide each sum along a row
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
