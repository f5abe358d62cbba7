"""The settings that the author's class was built with and that nothing vouches for, each with its rivals."""

from dataclasses import dataclass
from typing import Any

from gptserve_model.importing.inferring.assembly import ROTARY_BASES
from gptserve_model.importing.inferring.names import WINDOW
from gptserve_model.importing.source.building import Build, Builder
from gptserve_model.importing.source.sizing import distinct, head_counts
from gptserve_model.importing.source.values import ACTIVATIONS, UNSET, Setting, spelling
from gptserve_model.importing.verifying.losses import LONG_WINDOW_TOKENS, WINDOW_TOKENS

OFTEN_WRONG = ("heads", "rotary_base")  # These are tested even if a flag or the checkpoint gives them.
SHORTEST_WINDOW = 4
ORIGINS = {"constant": "your constant", "default": "a default", "given": "you", "stored": "the checkpoint"}


@dataclass(frozen=True)
class Doubt:
    """A setting whose value may not be the one that training used."""

    key: str
    setting: Setting
    candidates: list[Any]  # The value in use comes first.
    exhaustive: bool  # One of the candidates is right, so a clear winner is the answer.
    origin: str | None  # With None, the value may be used only if the loss confirms it.
    tokens: int = WINDOW_TOKENS  # An input has to be this long to show the difference.
    shapes_attention: bool = False  # It changes what a token attends to, and nothing else.

    @property
    def is_vouched_for(self) -> bool:
        return self.setting.origin in ("given", "stored") and self.origin is not None

    @property
    def is_linked_to_heads(self) -> bool:
        """Whether a wrong value can hide the head count. A wrong base or window spares the nearest tokens."""
        is_gradual = self.setting.quantity == "rotary_base" or _is_window(self.setting)
        return not self.is_vouched_for and (self.key == "heads" or (self.shapes_attention and not is_gradual))


def find_doubts(builder: Builder, build: Build, context: int) -> list[Doubt]:
    doubts = []
    for key, setting in build.settings.items():
        origin = _origin(build, key)
        is_vouched_for = origin and setting.origin in ("given", "stored")
        if setting.origin == "harmless" or setting.quantity in ("context", "vocab_size"):
            continue
        if not is_vouched_for or setting.quantity in OFTEN_WRONG:
            rivals, exhaustive = _rivals(builder, build, setting, origin is None, context)
            value = tuple(setting.value) if isinstance(setting.value, list) else spelling(setting.value)
            candidates = distinct([value, *rivals])
            tokens = min(context, LONG_WINDOW_TOKENS if _is_window(setting) else WINDOW_TOKENS)
            doubts.append(Doubt(key, setting, candidates, exhaustive, origin, tokens))
    return doubts


def is_current(build: Build, origin: str) -> bool:
    """Whether the constants, or the defaults, were written for this run: their sizes are the tensors'."""
    sizes = [s for s in build.settings.values() if s.quantity in ("width", "layers") or "hidden" in s.name]
    if origin == "constant":
        return all(size.value == size.written for size in sizes if size.origin == origin)
    # Defaults are there to be overridden, so they count only if no size is.
    sizes = [size for size in sizes if type(size.value) is int]
    return bool(sizes) and all(size.origin == origin and size.value == size.written for size in sizes)


def _origin(build: Build, key: str) -> str | None:
    """Where the value in use is from, unless that is no evidence for it."""
    setting = build.settings[key]
    if setting.origin not in ORIGINS or key in build.trial:
        return None
    # Whole numbers grow with a model, so those of another run say little. Other defaults seldom change.
    is_whole = type(setting.value) is int and setting.quantity != "rotary_base"
    grows = key == "heads" or (is_whole and (setting.origin == "constant" or _is_window(setting)))
    if grows and setting.origin in ("constant", "default") and not is_current(build, setting.origin):
        return None
    return ORIGINS[setting.origin]


def _is_window(setting: Setting) -> bool:
    is_length = setting.value is None or setting.value is UNSET or type(setting.value) is int
    return is_length and WINDOW.fullmatch(setting.name) is not None


def _rivals(
    builder: Builder, build: Build, setting: Setting, is_guess: bool, context: int
) -> tuple[list[Any], bool]:
    """Other values, and whether they are all that there are."""
    value, quantity = setting.value, setting.quantity
    if isinstance(value, bool):
        return [not value], True
    if quantity == "heads" and type(value) is int:
        return head_counts(builder, build), True
    if quantity == "activation" and (isinstance(value, str) or callable(value)):
        return [*ACTIVATIONS, *builder.choices(setting)], True
    if isinstance(value, str):
        choices = distinct(builder.choices(setting), value)
        return choices or ["other"], bool(choices)  # With no other in sight, the code may have an `else`.
    if quantity == "rotary_base" and isinstance(value, int | float) and value:
        return [base for base in ROTARY_BASES if base != value], True
    if isinstance(value, float):
        factors = (100, 0.01) if "eps" in setting.name.lower() else (2, 0.5, 8, 0.125)
        return [*(value * factor for factor in factors), 1.0], False
    if _is_window(setting):
        tokens = min(context, LONG_WINDOW_TOKENS)
        windows = [tokens >> shift for shift in range(tokens.bit_length())]
        return [window for window in windows if window >= SHORTEST_WINDOW], False
    if isinstance(value, int):
        return [2 * value or 1, value // 2, *([*builder.choices(setting), 1, 2] if is_guess else [])], False
    if isinstance(value, list | tuple):  # It may hold a choice for each layer.
        written = setting.written if isinstance(setting.written, list | tuple) else value
        entries = [entry for entry in distinct(list(written)) if isinstance(entry, int | float | str)]
        return [(entry,) * len(value) for entry in entries[:4]], False
    return [1, *builder.choices(setting)] if is_guess else [], False
