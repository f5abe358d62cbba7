"""What a training run can be told. Each field is also a flag of `gptserve train`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gptserve_model.config import ModelConfig
from gptserve_model.devices import DeviceName
from gptserve_model.errors import GptserveError, describe

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"norm": "rmsnorm", "positions": "rotary", "activation": "silu", "gated": True, "tied": True},
    "gpt2": {"activation": "gelu_tanh", "tied": True}
    | dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias"], True),
    "sinusoidal": {"positions": "sinusoidal", "tied": True, "mlp_bias": True, "norm_bias": True},
    "learned": {"activation": "relu"}
    | dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias", "head_bias"], True),
}
DEFAULT_STEPS = 1000


class TrainSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    arch: Literal["llama", "gpt2", "sinusoidal", "learned"] = Field("llama", description="The architecture.")
    layers: int = Field(4, ge=1, description="Transformer blocks.")
    heads: int = Field(4, ge=1, description="Attention heads in each block.")
    width: int = Field(128, ge=1, description="Size of the residual stream.")
    context: int = Field(256, ge=1, description="Tokens that the model sees at once.")
    steps: int | None = Field(None, ge=1, description=f"Budget in steps ({DEFAULT_STEPS} if none is given).")
    minutes: float | None = Field(
        None, gt=0, description="Budget in time. The first budget to run out ends it."
    )
    batch: int = Field(16, ge=1, description="Sequences in each step.")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout on embeddings and residual branches.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds the weights and the order of the data.")
    device: DeviceName = Field("auto", description="auto is CUDA if there is a GPU, and otherwise the CPU.")

    def architecture(self, vocab_size: int) -> ModelConfig:
        if self.width % self.heads:
            raise GptserveError(f"--width {self.width} is not a multiple of --heads {self.heads}")
        options = ARCHITECTURES[self.arch]
        try:
            return ModelConfig(
                vocab_size=vocab_size,
                context=self.context,
                width=self.width,
                layers=self.layers,
                heads=self.heads,
                kv_heads=self.heads,
                head_size=self.width // self.heads,
                mlp_width=self.width * (3 if options.get("gated") else 4),
                # Unscaled, small embeddings would drown in sinusoids of amplitude 1.
                embedding_scale=self.width**0.5 if self.arch == "sinusoidal" else 1.0,
                **options,
            )
        except ValidationError as error:
            raise GptserveError(f"{describe(error)}; change --width or --heads") from None

    def progress(self, step: int, seconds: float) -> float:
        """The share of the budget that is spent."""
        steps = self.steps or (None if self.minutes else DEFAULT_STEPS)
        return max(step / steps if steps else 0.0, seconds / 60 / self.minutes if self.minutes else 0.0)
