"""The forward pass, written once over operations that each backend supplies."""

from typing import Protocol, TypeVar

from gptserve_model.config import ModelConfig

Rows = TypeVar("Rows")


class Ops(Protocol[Rows]):
    """Coarse operations on [tokens, features] activations. Weights are referred to by name."""

    def embed(self) -> Rows:
        """The scaled token embeddings, plus the position table if there is one."""

    def normalize(self, x: Rows, norm: str) -> Rows:
        """A norm on its own. `x` is not used again."""

    def project(self, x: Rows, linear: str, norm: str | None, activate: bool = False) -> Rows:
        """An optional norm, a linear layer, and optionally the (gated) activation."""

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """QK norm, rotation and causal attention."""

    def add_projection(self, x: Rows, y: Rows, linear: str) -> Rows:
        """`x + linear(y)`. `x` is not used again."""

    def pick(self, x: Rows) -> Rows:
        """Only the rows whose logits are wanted."""


def forward(config: ModelConfig, ops: Ops[Rows]) -> Rows:
    """The logits of the picked rows."""
    pre = config.norm_placement == "pre"
    x = ops.embed()
    for layer in range(config.layers):
        at = f"layers.{layer}"
        qkv = ops.project(x, f"{at}.qkv", f"{at}.attention_norm" if pre else None)
        attended = ops.attend(qkv, layer)
        if layer == config.layers - 1:  # from here on, no row reads another
            x, attended = ops.pick(x), ops.pick(attended)
        x = ops.add_projection(x, attended, f"{at}.attention_out")
        if not pre:
            x = ops.normalize(x, f"{at}.attention_norm")

        hidden = ops.project(x, f"{at}.mlp_in", f"{at}.mlp_norm" if pre else None, activate=True)
        x = ops.add_projection(x, hidden, f"{at}.mlp_out")
        if not pre:
            x = ops.normalize(x, f"{at}.mlp_norm")
    return ops.project(x, "head", "final_norm" if config.final_norm else None)
