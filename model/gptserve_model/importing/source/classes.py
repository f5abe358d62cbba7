"""From the name of a class, or of none, to a module of that class with the checkpoint's weights in it."""

from collections.abc import Iterator
from contextlib import suppress

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.blame import described
from gptserve_model.importing.modules.calling import Caller
from gptserve_model.importing.modules.conventions import CannotCall, Found, find_convention, random_ids
from gptserve_model.importing.modules.faults import differs
from gptserve_model.importing.source.building import Build, Builder
from gptserve_model.importing.source.execution import Undefined, missing_package
from gptserve_model.importing.source.sizing import fit_sizes, head_counts, with_heads
from gptserve_model.importing.source.values import UNKNOWN_CONTEXT, Trial

FUNCTION_ADVICE = (
    "give --source FILE:FUNCTION, with a function that takes the checkpoint's path "
    "and returns the loaded module"
)
SHORTEST_PROBE_TOKENS = 8  # This is for a table of positions that is shorter than the usual probe.
LISTED_GUESSES = 8
SHOWN_BY_TENSORS = ("vocab_size", "width", "mlp_width", "layers")


def explained(error: BaseException) -> str:
    """An error of the author's code, with the line that raised it."""
    if isinstance(error, Undefined | ModelError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return missing_package(error, "it")
    return described(error)


def fitted_class(builder: Builder, name: str | None) -> tuple[str, Build]:
    """The class that is named, or else the first in the file that the checkpoint fits."""
    failures: list[tuple[str, Build]] = []
    for candidate in [name] if name else builder.classes():
        builder.choose(candidate)
        most_keys = max((other.misfit.shared_keys for _, other in failures), default=0)
        build = fit_sizes(builder, most_keys * 2 // 3 + 1)
        if build.fits:
            return candidate, build
        failures.append((candidate, build))
    if not failures:
        raise ModelError(builder.first_problem() or "it defines no nn.Module class")
    # One that cannot be built at all may well be the model, and one that shares few tensors is not.
    tensors = len(builder.known.sizes.tensors)
    likely = (pair for pair in failures if pair[1].error or 2 * pair[1].misfit.shared_keys > tensors)
    candidate, build = next(likely, failures[0])
    if isinstance(build.error, Undefined | ModuleNotFoundError):
        raise ModelError(f"cannot build {candidate}: {explained(build.error)}")
    if not name and (problem := builder.first_problem()) and not build.error:
        raise ModelError(f"no class that could be defined fits the checkpoint, and {problem}")
    cause = explained(build.error) if build.error else build.misfit.problems[0]
    guessed = [setting for setting in build.settings.values() if setting.origin == "guess"]
    unknown = [setting.name for setting in guessed if setting.quantity not in SHOWN_BY_TENSORS]
    flags = " ".join(f"--set {name}=VALUE" for name in unknown[:LISTED_GUESSES]) or "--set NAME=VALUE"
    raise ModelError(
        f"cannot build {candidate} so that the checkpoint fits it: {cause}. "
        f"Give the values that you trained with as {flags}; or {FUNCTION_ADVICE}"
    )


def running_build(builder: Builder, build: Build, context: int | None) -> tuple[Build, Found]:
    """The loaded module and the way to call it. A count from another run may keep it from running."""
    try:
        return _called(builder, build.trial, context)
    except CannotCall as refusal:
        failure = refusal
    for trial in _with_another_count(builder, build):
        with suppress(ModelError):
            return _called(builder, trial, context)
    raise failure


def _with_another_count(builder: Builder, build: Build) -> Iterator[Trial]:
    """Each changes one count that nothing vouches for. The loss or the user settles it afterwards."""
    for key, setting in build.settings.items():
        if setting.origin not in ("constant", "default", "guess") or type(setting.value) is not int:
            continue
        if key == "heads":
            counts = [count for count in head_counts(builder, build) if count != setting.value]
            yield from (with_heads(builder, build, count).trial for count in counts)
        elif setting.quantity is None and setting.value != 1:
            yield build.trial | {key: 1}


def refuse_random_tensors(builder: Builder, build: Build, found: Found) -> None:
    """A class may draw a tensor at random and not save it, and is then another model each time."""
    other = builder.load(build.trial, seed=1).module
    assert other is not None
    ids = random_ids(found.vocab_size, 1, 4)
    if differs(found.caller(ids).clone(), Caller(other, found.caller.convention)(ids)):
        raise ModelError(
            f"{type(other).__name__} draws a tensor at random that the checkpoint does not hold, so it is "
            f"another model each time that it is built. If a seed fixed that tensor, {FUNCTION_ADVICE}"
        )


def _called(builder: Builder, trial: Trial, context: int | None) -> tuple[Build, Found]:
    build = builder.load(trial)
    assert build.module is not None
    try:
        return build, find_convention(build.module, context or UNKNOWN_CONTEXT)
    except CannotCall:
        if context:
            raise
        return build, find_convention(build.module, SHORTEST_PROBE_TOKENS)
