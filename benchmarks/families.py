"""Loads every causal family of the installed transformers as a tiny random model, and compares the two.

    python -m benchmarks.families                  # all of them
    python -m benchmarks.families llama mixtral    # only these
    python -m benchmarks.families --after mamba    # the rest of a run that was stopped

Each is saved as a folder, loaded as a user's would be, and run on its backend over its whole context.
The reference is transformers' plain attention. The exit status is 1 if any family is wrong.
"""

import argparse
import logging
import os
import random
import signal
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from gptserve.backends.module.cached_decoding import is_recurrent
from gptserve_model.errors import GptserveError
from gptserve_model.formats.huggingface.exporting import export_folder
from gptserve_model.loading import load_model
from gptserve_model.module_model import ModuleModel
from gptserve_model.storage.entries import SIZE_VARIABLE
from tests.support.families import ALL_FAMILIES, CONTEXT, tiny_family
from tests.support.running import all_logits, open_runner

CHUNK = 20
TOLERANCE = 1e-4  # This is for any log-probability.
FAST, MODULE, REFUSED, WRONG, UNBUILT = "fast backend", "module backend", "refused", "WRONG", "not built tiny"


class OutOfTime(BaseException):
    """No `except Exception` on the way may swallow this."""


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """It counts this process's own CPU time, so a busy machine does not change the result."""

    def stop(*_: object) -> None:
        raise OutOfTime(f"it took more than {seconds} s")

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def their_logits(theirs: torch.nn.Module, ids: list[int]) -> torch.Tensor:
    """Each chunk sees only the tokens up to its end, because a top-k breaks ties by the length."""
    with torch.no_grad():
        return torch.cat([
            theirs(input_ids=torch.tensor([ids[: start + CHUNK]]), use_cache=False).logits[0, start:]
            for start in range(0, len(ids), CHUNK)
        ])  # fmt: skip


def compare(theirs: torch.nn.Module, folder: Path, backend: str, export: bool) -> tuple[str, str]:
    """The verdict on a saved model, and its reason."""
    try:
        ours = load_model(folder)
    except GptserveError as error:
        return REFUSED, str(error).removeprefix(f"cannot load {folder}: ")
    # A family that states no context is given a long one, which would only cost time here.
    length = min(ours.info.context, 2 * CONTEXT)
    ids = random.Random(0).choices(range(ours.info.vocab_size), k=length)
    expected = their_logits(theirs, ids).log_softmax(-1)
    with open_runner(ours, backend, threads=1) as runner:
        found = torch.tensor(all_logits(runner, ids, CHUNK)).log_softmax(-1)
    error = (found.clamp(min=-100) - expected.clamp(min=-100)).abs().max().item()
    if not error <= TOLERANCE:
        return WRONG, f"by {error:.1e}, on the {runner.backend} backend"
    if isinstance(ours, ModuleModel):
        return MODULE, ours.reason
    if export:
        try:
            export_folder(ours, folder / "exported")
        except GptserveError as problem:
            return FAST, f"{error:.0e}, but it is not exported: {problem}"
    return FAST, f"{error:.0e}"


def try_family(family: str, options: argparse.Namespace) -> tuple[str, str, bool]:
    """The verdict, its reason, and whether the family has a recurrence."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with time_limit(options.seconds):
                theirs = tiny_family(family)
                their_logits(theirs, [3, 4, 5])
                theirs.save_pretrained(folder)
                if theirs.config.model_type not in ALL_FAMILIES:
                    raise ValueError("transformers cannot load the folder that it saves")
        except (Exception, OutOfTime) as error:
            return UNBUILT, f"{type(error).__name__}: {error}", False
        recurs = is_recurrent(theirs)
        try:
            with time_limit(options.seconds):
                return *compare(theirs, Path(folder), options.backend, options.export), recurs
        except OutOfTime as error:
            return REFUSED, str(error), recurs
        except Exception as error:
            return WRONG, f"it raised {type(error).__name__}: {error}", recurs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=ALL_FAMILIES)
    parser.add_argument("--after", help="Skip the families up to this one.")
    parser.add_argument("--backend", choices=["cpu", "cuda", "reference"], default="cpu")
    parser.add_argument("--export", action="store_true", help="Also export each graph, and read it back.")
    parser.add_argument("--seconds", type=int, default=60, help="The CPU time that one family may take.")
    options = parser.parse_args()
    families = options.families[options.families.index(options.after) + 1 if options.after else 0 :]

    os.environ[SIZE_VARIABLE] = "0"  # The user's own models stay in their cache.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    counts = Counter[tuple[str, bool]]()
    for family in families:
        verdict, reason, recurs = try_family(family, options)
        counts[verdict, recurs] += 1
        kind = "recurrent" if recurs else ""
        print(f"{family:26} {kind:9} {verdict:14} {' '.join(reason.split()):.300}", flush=True)
    print(f"\ntransformers {transformers.__version__:13} no recurrence  recurrent")
    for verdict in (FAST, MODULE, REFUSED, WRONG, UNBUILT):
        print(f"{verdict:26} {counts[verdict, False]:13} {counts[verdict, True]:10}")
    sys.exit(any(verdict == WRONG for verdict, _ in counts))


if __name__ == "__main__":
    main()
