"""Searches for the settings with which a class has the checkpoint's tensors, one setting at a time."""

from collections.abc import Collection, Iterator
from typing import Any

from gptserve_model.importing.inferring.names import meaning
from gptserve_model.importing.source.building import Build, Builder
from gptserve_model.importing.source.values import UNKNOWN_CONTEXT, UNSET, Setting, Trial
from gptserve_model.importing.verifying.losses import LONG_WINDOW_TOKENS

# Sizes are tried in this order, after the switches. A head size can make up for a wrong head count, and
# fewer layers for any fault in a layer, so those two are last.
ORDER = ("width", "vocab_size", "mlp_width", "context", "kv_heads", "heads", None, "head_size", "layers")
APART_FROM_HEADS = ("width", "vocab_size", "mlp_width", "context", "layers", "heads")
COMMONEST_MISFITS = 4
MOST_HEADS, SMALLEST_HEAD = 128, 8
MOST_REPAIRS = 8


def fit_sizes(builder: Builder, fewest_keys: int = 1) -> Build:
    """The build that comes closest to the checkpoint, with no more changed than that takes.

    There is no search for a class that has fewer than `fewest_keys` of the checkpoint's keys.
    """
    best = builder.build({})
    if not best.misfit.cost:
        return best
    if not best.fits:
        resized = _repaired(builder, _resized(builder, best))
        best = min(best, resized, key=lambda build: build.misfit.cost)
        if best.misfit.shared_keys < fewest_keys:
            return best if best.module is not None else resized
    best = descend(builder, best)
    # Heads, their size and their groups may have to change together.
    for heads in head_counts(builder, best) if not best.fits and _is_free(best, "heads") else ():
        if (other := with_heads(builder, best, heads)).misfit.cost < best.misfit.cost:
            best = descend(builder, other)
        if best.fits:
            break
    for key in sorted(best.trial, key=lambda key: key == "context"):
        simpler = builder.build({other: value for other, value in best.trial.items() if other != key})
        best = simpler if simpler.misfit.cost <= best.misfit.cost else best
    return best


def descend(builder: Builder, build: Build, keys: Collection[str] | None = None) -> Build:
    """Changes one of the settings at a time, while that brings the class closer to the checkpoint."""
    while build.module is not None:
        start = build
        for key in _in_order(build):
            if not build.misfit.cost:
                return build
            if key in build.settings and (keys is None or key in keys):
                values = distinct(_candidates(builder, build, build.settings[key]), build.settings[key].value)
                others = (builder.build(build.trial | {key: value}) for value in values)
                build = min([build, *others], key=lambda other: other.misfit.cost)
        if build is start:
            break
    return build


def with_heads(builder: Builder, build: Build, heads: int) -> Build:
    """The closest build with another head count. The sizes that were found for the old one may change."""
    followers = {
        key: setting
        for key, setting in build.settings.items()
        if setting.quantity in ("kv_heads", "head_size") and setting.origin != "given"
    }
    trial, before = build.trial | {"heads": heads}, build.settings["heads"].value
    if (plain := builder.build(trial)).fits and plain.misfit.cost <= build.misfit.cost:
        return plain
    for key, setting in followers.items():
        if type(setting.value) is int and type(before) is int:
            ratio = heads / before if setting.quantity == "kv_heads" else before / heads
            trial[key] = max(1, round(setting.value * ratio))
    found = {key for key in build.trial if meaning(key) not in APART_FROM_HEADS}
    counts = {key for key in found if type(build.trial[key]) is int}
    return descend(builder, builder.build(trial), {*followers, *counts})


def head_counts(builder: Builder, build: Build) -> list[int]:
    """Those that divide the width, or that divide a matrix into heads of the size that the class has."""
    sizes = builder.known.sizes
    counts = {*_divisors(sizes.width), *sizes.list_lengths}
    for setting in build.settings.values():
        if setting.quantity == "head_size" and type(setting.value) is int:
            rows = {len(tensor) for tensor in sizes.tensors.values() if tensor.ndim == 2}
            counts |= {count // setting.value for count in rows if not count % setting.value}
    return sorted(count for count in counts if count <= MOST_HEADS)


def distinct(values: Iterator[Any] | list[Any], *without: Any) -> list[Any]:
    """Lists cannot be hashed, and True is no count, so values are compared as they are written."""
    known = set(map(repr, without))
    return [value for text, value in {repr(value): value for value in values}.items() if text not in known]


def _resized(builder: Builder, build: Build) -> Build:
    """The sizes in the code may be those of another run, so the search starts from the tensors' own."""
    sizes = builder.known.sizes
    layers = next(iter(sizes.list_lengths), 1)
    while True:  # A config's entries come to light only as the constructor gets further.
        open_ = {key: s for key, s in build.settings.items() if s.origin in ("constant", "default", "guess")}
        written = {meaning(s.name): s.written for s in open_.values() if type(s.written) is int}
        heads = getattr(build.settings.get("heads"), "value", None) or 1
        heads = (
            1 if "heads" in open_ and (sizes.width % heads or heads * SMALLEST_HEAD > sizes.width) else heads
        )
        guesses = {"width": sizes.width, "mlp_width": sizes.width, "vocab_size": sizes.vocab_size}
        guesses |= {"layers": layers, "heads": heads, "kv_heads": heads, "head_size": sizes.width // heads}
        if written.get("context", 0) > LONG_WINDOW_TOKENS:  # Its tables would slow every build down.
            guesses["context"] = UNKNOWN_CONTEXT
        trial: Trial = {}
        for key, setting in open_.items():
            if type(setting.written) is int and meaning(setting.name) in guesses:
                trial[key] = guesses[meaning(setting.name) or ""]
            elif isinstance(setting.written, list | tuple) and len(setting.written) == written.get("layers"):
                trial[key] = (setting.written * layers)[:layers]  # It has an entry for each layer.
        if trial.keys() <= build.trial.keys():
            return build
        build = builder.build(trial | build.trial)


def _repaired(builder: Builder, build: Build) -> Build:
    """If the constructor fails, the first change with which it succeeds, or at least gets further."""
    for _ in range(MOST_REPAIRS):
        if build.module is not None or isinstance(build.error, NameError | ImportError):
            break
        further = None
        for key in sorted(_in_order(build), key=lambda key: build.settings[key].origin != "guess"):
            setting = build.settings[key]
            for value in distinct(_repairs(builder, setting), setting.value):
                other = builder.build(build.trial | {key: value})
                if other.module is not None:
                    return other
                if not further and len(other.settings) > len(build.settings):
                    further = other
        if not further:
            break
        build = _resized(builder, further)
    return build


def _repairs(builder: Builder, setting: Setting) -> Iterator[Any]:
    if isinstance(setting.value, bool):
        yield not setting.value
    elif setting.origin == "guess":
        yield from (*builder.choices(setting), None, builder.known.sizes.width, 1)
    elif type(setting.value) is int:
        yield UNKNOWN_CONTEXT if setting.quantity == "context" else 1
    elif setting.value is None:  # A size that is optional may be required by another setting.
        yield builder.known.sizes.width


def _candidates(builder: Builder, build: Build, setting: Setting) -> Iterator[Any]:
    value, misfit = setting.value, build.misfit
    pairs = [pair for pair, _ in misfit.sizes.most_common(COMMONEST_MISFITS)]
    yield setting.written
    if setting.origin == "harmless":  # A dropout layer that is left out renumbers those after it.
        yield from [0.1] * (setting.quantity == "dropout" and misfit.has_absences)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, str):
        yield from builder.choices(setting)
    elif setting.quantity == "layers":
        yield from _layer_counts(builder)
    elif isinstance(value, float):
        yield from (value * wanted / made for made, wanted in pairs if made)
    elif isinstance(value, int) or value is None or value is UNSET:
        counts = [wanted for _, wanted in pairs]
        if isinstance(value, int):
            counts += [value * wanted // made for made, wanted in pairs if made]
            counts += [value + wanted - made for made, wanted in pairs]
        if misfit.has_absences:
            counts += _layer_counts(builder)
            yield from builder.choices(setting) if setting.origin == "guess" or value is None else ()
            yield from [0, None] * (setting.origin == "guess")
        if setting.quantity == "kv_heads" and "heads" in build.settings:
            counts += _divisors(build.settings["heads"].value or 1)
        yield from (count for count in counts if count > 0)


def _layer_counts(builder: Builder) -> list[int]:
    """A list may hold attention and MLP in turn, or end in a norm."""
    lengths = builder.known.sizes.list_lengths
    return [count for length in lengths for count in (length, length // 2, length - 1, length + 1) if count]


def _in_order(build: Build) -> list[str]:
    """The keys of the settings that may change. What the checkpoint stores is doubted last."""
    settings = {key: setting for key, setting in build.settings.items() if _is_free(build, key)}

    def rank(key: str) -> tuple[bool, bool, int]:
        quantity = meaning(settings[key].name)
        is_switch = isinstance(settings[key].value, bool | str)
        return (
            settings[key].origin == "stored",
            not is_switch,
            ORDER.index(quantity if quantity in ORDER else None),
        )

    return sorted(settings, key=rank)


def _is_free(build: Build, key: str) -> bool:
    return key in build.settings and build.settings[key].origin != "given"


def _divisors(number: int) -> list[int]:
    return [count for count in range(1, min(number, MOST_HEADS) + 1) if not number % count]
