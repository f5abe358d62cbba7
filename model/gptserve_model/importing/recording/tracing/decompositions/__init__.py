"""Rewrites torch's operations as primitives, views and pointwise operations, each under its aten name.

A decomposition takes the tape and then the operation's own arguments. It may return NotImplemented.
"""

from gptserve_model.importing.recording.tracing.decompositions import layers, moving, reducing

DECOMPOSITIONS = moving.TABLE | reducing.TABLE | layers.TABLE
# Other operations on small constants are simply run. These may give a large result, or must not round.
LAZY_FOR_CONSTANTS = moving.LAZY_FOR_CONSTANTS

__all__ = ["DECOMPOSITIONS", "LAZY_FOR_CONSTANTS"]
