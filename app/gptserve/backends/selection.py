"""Chooses the device, precision and backend for a model."""

import gc
import logging
import sys

import torch

from gptserve.backends.cpu.runner import CpuRunner
from gptserve.backends.cpu.weights.preparing import pack_model
from gptserve.backends.interface import Runner
from gptserve.backends.module.runner import ModuleRunner
from gptserve.backends.reference import probe
from gptserve.backends.reference.runner import ReferenceRunner
from gptserve.backends.settings import INTEGER_DTYPES, DtypeName, RunnerSettings
from gptserve.backends.threads import choose_threads
from gptserve.backends.trial.job import Verdict
from gptserve.backends.trial.launch import TrialError, try_kernels
from gptserve_model.devices import choose_device
from gptserve_model.errors import GptserveError
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.progress import working

log = logging.getLogger(__name__)

OLDEST_CHIP = (7, 5)  # This is Turing, the first that the kernels are compiled for in tests.


def create_runner(model: Model | ModuleModel, settings: RunnerSettings) -> Runner:
    device = choose_device(settings.device)
    threads = choose_threads(settings)
    if isinstance(model, ModuleModel):
        return ModuleRunner(model, settings, device, threads)
    if settings.backend == "module":
        raise GptserveError(
            f"--backend module calls the author's own module, and {model.name} came without one; "
            "give the module to gptserve.load or gptserve.serve, or use --backend reference"
        )
    dtype = choose_dtype(model, device, settings)
    if device == "cpu" and settings.backend == "auto":
        return CpuRunner(pack_model(model, dtype, threads), settings, threads)
    if device == "cuda" and settings.backend == "auto":
        if sys.platform == "linux" and torch.cuda.get_device_capability() >= OLDEST_CHIP:
            return checked_cuda_runner(model, settings, device, dtype, threads)
        log.info("The fast GPU backend is for Linux and GPUs from Turing on, so plain torch serves here.")
    return ReferenceRunner(model, settings, device, dtype, threads)


def checked_cuda_runner(
    model: Model, settings: RunnerSettings, device: str, dtype: DtypeName, threads: int
) -> Runner:
    """The Triton backend if it builds here and passes the probe, and otherwise plain torch on the GPU."""

    def check_and_build() -> Runner:
        from gptserve.backends.cuda.runner import CudaRunner  # Triton exists only on Linux.

        verdict = try_kernels(model, settings, device, dtype)
        runner = CudaRunner(model, settings, device, dtype)
        same_bits = probe.check(runner, model) if verdict is Verdict.NOT_TRIED else verdict is Verdict.PASSED
        if not same_bits:  # Plain torch would be no better in this, and much slower.
            runner.batch_invariant = False
            log.warning("On this GPU, the last bits of an answer's logits depend on the batch.")
        return runner

    try:
        with working("Compiling and checking GPU kernels"):
            return check_and_build()
    except GptserveError:
        raise
    except Exception as error:  # Triton or a C compiler may be missing, the chip unknown, or a result wrong.
        log.error(
            "WARNING: THE FAST GPU BACKEND CANNOT BE USED. Serving through plain torch, which is much slower "
            "and whose answers may depend on the batch. The cause: %s",
            error if isinstance(error, TrialError) else f"{type(error).__name__}: {error}",
        )
    gc.collect()
    torch.cuda.empty_cache()
    return ReferenceRunner(model, settings, device, dtype, threads)


def choose_dtype(model: Model, device: str, settings: RunnerSettings) -> DtypeName:
    usable: dict[torch.dtype, DtypeName] = {torch.float32: "float32"}
    if device != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False):
        usable[torch.bfloat16] = "bfloat16"
    if device != "cpu":
        usable[torch.float16] = "float16"
    if settings.dtype == "auto":
        # Vectors and computed tables are served in float32 whatever the dtype, so only matrices count.
        matrices = [
            name for name, spec in model.graph.tensors.items() if spec.trainable and len(spec.shape) > 1
        ]
        stored = {model.weights[name].dtype for name in matrices}
        return usable.get(stored.pop(), "float32") if len(stored) == 1 else "float32"
    choices = [*usable.values(), *(INTEGER_DTYPES if device == "cpu" and settings.backend == "auto" else ())]
    if settings.dtype not in choices:
        where = f"this {device} device" if device != "cpu" or settings.backend == "auto" else "this backend"
        advice = ", or --device cpu" if settings.dtype in INTEGER_DTYPES and device != "cpu" else ""
        raise GptserveError(
            f"--dtype {settings.dtype} is not available on {where}; use {' or '.join(choices)}{advice}"
        )
    return settings.dtype
