"""The options of the usual transformer, which the trainer builds, and how a model's texts begin and end."""

from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from gptserve_model.graph.operations import Activation as Activation

OnContextFull = Literal["slide", "stop"]

# Each is several times what any published model has, so a size beyond it is a mistake. The context's is
# also where float32 stops telling positions apart.
SIZE_LIMITS = {
    "vocab_size": 2**24,
    "context": 2**24,
    "width": 2**17,
    "layers": 2**12,
    "heads": 2**12,
    "kv_heads": 2**12,
    "head_size": 2**17,
    "mlp_width": 2**20,
}
# Of the sinusoidal or rotary table, which no file's size bounds: 4M positions for heads of 128, or 2 GiB.
POSITION_TABLE_LIMIT = 2**29


class ModelConfig(BaseModel):
    """A transformer by its options. They are frozen: any other model is recorded as a graph."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    vocab_size: PositiveInt
    context: PositiveInt
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    mlp_width: PositiveInt

    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_placement: Literal["pre", "post"] = "pre"
    norm_eps: PositiveFloat = 1e-5
    final_norm: bool = True
    qk_norm: bool = False  # an RMSNorm over each query and key head, before the rotation

    positions: Literal["learned", "sinusoidal", "rotary", "none"] = "learned"
    rotary_base: PositiveFloat = 10_000.0
    rotary_stretch: tuple[PositiveFloat, ...] | None = None  # a divisor for each frequency

    activation: Activation = "gelu"
    gated: bool = False

    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    head_bias: bool = False
    tied: bool = False

    attention_scale: PositiveFloat | None = None  # None is 1 / sqrt(head_size)
    embedding_scale: PositiveFloat = 1.0

    @field_validator(*SIZE_LIMITS, mode="wrap")
    @classmethod
    def _check_size(cls, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        # A float such as 1e30 is too large to be parsed as an integer at all.
        size = given if isinstance(given, float) else parse(given)
        if size > (limit := SIZE_LIMITS[str(info.field_name)]):
            raise ValueError(f"{size} is more than any model has; the most is {limit:,}")
        return parse(given)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        row = {"rotary": self.head_size, "sinusoidal": self.width}.get(self.positions, 1)
        if self.context > (most := POSITION_TABLE_LIMIT // row):
            raise ValueError(
                f"a context of {self.context:,} is too long; this model's can be {most:,} at most"
            )
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_size}")
        if self.rotary_stretch and len(self.rotary_stretch) != self.head_size // 2:
            raise ValueError(f"rotary_stretch needs {self.head_size // 2} values")
        return self

    @property
    def score_scale(self) -> float:
        """What query-key products are multiplied by."""
        return self.attention_scale or float(self.head_size**-0.5)


class SamplingDefaults(BaseModel):
    """How a model's makers say that it should be sampled. Chat uses these where a request gives none."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    @classmethod
    def from_generation_config(cls, config: dict[str, Any]) -> "SamplingDefaults":
        """A value that no request could give is passed over, since the model is usable without it."""
        usable: dict[str, Any] = {}
        for name in cls.model_fields.keys() & config.keys():
            with suppress(ValidationError):
                usable |= cls(**{name: config[name]}).given
        if config.get("do_sample") is False:
            usable["temperature"] = 0.0
        return cls(**usable)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


class GenerationDefaults(BaseModel):
    """How a model's texts begin and end, and how it chats."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    on_context_full: OnContextFull = "slide"
    chat_template: str | None = None
    chat_tokens: dict[str, str] = {}  # what the template calls bos_token, eos_token and so on
    sampling: SamplingDefaults = SamplingDefaults()


class Origin(BaseModel):
    """The settings of the Hugging Face folder that a model was recorded from, which an export needs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    config: dict[str, Any]
    generation_config: dict[str, Any] = {}
    tokenizer_config: dict[str, Any] = {}  # These are only the settings that a tokenizer.json cannot hold.
