"""The values that the author's class was built with and that nothing vouches for, each with its rivals."""

from dataclasses import dataclass, replace
from typing import Any

from gptserve_model.importing.inferring.assembly import ROTARY_BASES
from gptserve_model.importing.inferring.names import WINDOW, meaning
from gptserve_model.importing.source import filtering
from gptserve_model.importing.source.building import ACTIVATIONS, Built, find, spelling
from gptserve_model.importing.source.job import Job
from gptserve_model.importing.source.loader import MISSING
from gptserve_model.importing.verifying.losses import LONG_WINDOW_TOKENS, WINDOW_TOKENS

# The tensors show these, or they are tested in another way, or they do nothing in eval mode.
NOT_IN_DOUBT = {
    "heads",
    "kv_heads",
    "width",
    "mlp_width",
    "layers",
    "vocab_size",
    "context",
    "dropout",
    "device",
}
SHORTEST_WINDOW = 4


@dataclass(frozen=True)
class Doubt:
    """A constant, or a constructor's default, that may not be what training used."""

    name: str  # the author's, or `heads`
    candidates: list[Any]  # with the value in use first
    origin: str | None  # where that value is from; None if it may be used only when the loss confirms it
    exhaustive: bool  # one of the candidates is right, so a clear winner is the answer
    tokens: int = WINDOW_TOKENS  # how long an input it takes to show


def find_doubts(job: Job, built: Built, stored: dict[str, Any], context: int) -> list[Doubt]:
    doubts = []
    if all(find(values, "heads", "heads") is MISSING for values in (job.known, job.given, stored)):
        doubts.append(_head_count(job, built))
    for name, value in (built.defaults | built.constants_used).items():
        if meaning(name) not in NOT_IN_DOUBT and (doubt := _doubt(name, value, built, context)):
            if name in built.constants_used:
                doubt = replace(doubt, origin="your constant")
            doubts.append(doubt)
    return doubts


def _head_count(job: Job, built: Built) -> Doubt:
    sizes = {quantity: find(built.constants, quantity, quantity) for quantity in ("width", "layers")}
    # Constants that disagree with the tensors were written for another run.
    current = all(size in (MISSING, job.known[quantity]) for quantity, size in sizes.items())
    heads = find(built.constants, "heads", "heads")
    if current and heads in job.head_counts:
        return Doubt("heads", list(dict.fromkeys([heads, *job.head_counts])), "your constant", True)
    return Doubt("heads", job.head_counts, None, True)


def _doubt(name: str, value: Any, built: Built, context: int) -> Doubt | None:
    """As for a default. A whole number or None may stay unconfirmed, since such defaults seldom change."""
    if isinstance(value, bool):
        return Doubt(name, [value, not value], None, True)
    if meaning(name) == "activation" and (isinstance(value, str) or callable(value)):
        choices = filtering.choices(built.statements, name, spelling(value))
        return Doubt(name, list(dict.fromkeys([choices[0], *ACTIVATIONS, *choices])), None, True)
    if isinstance(value, str):
        choices = filtering.choices(built.statements, name, value)
        # With only one string in sight, the code may still have an `else`.
        return Doubt(name, choices if len(choices) > 1 else [value, "other"], None, True)
    if meaning(name) == "rotary_base" and isinstance(value, int | float) and value:
        return Doubt(name, list(dict.fromkeys([value, *ROTARY_BASES])), None, True)
    if isinstance(value, float):
        factors = (100, 0.01) if "eps" in name.lower() else (2, 0.5, 8, 0.125)
        return Doubt(name, list(dict.fromkeys([value, *(value * f for f in factors), 1.0])), None, False)
    if WINDOW.fullmatch(name) and (value is None or isinstance(value, int)):
        tokens = min(context, LONG_WINDOW_TOKENS)
        windows = [
            tokens >> shift for shift in range(tokens.bit_length()) if tokens >> shift >= SHORTEST_WINDOW
        ]
        return Doubt(name, list(dict.fromkeys([value, *windows])), "a default", False, tokens)
    if isinstance(value, int):
        return Doubt(name, list(dict.fromkeys([value, 2 * value or 1, value // 2])), "a default", False)
    return None
