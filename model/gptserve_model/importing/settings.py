"""What a user can tell us about a checkpoint that other code saved. Each field is also a flag."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator

from gptserve_model.config import Activation

QkvOrder = Literal["qkv", "qvk", "kqv", "kvq", "vqk", "vkq"]


class Architecture(BaseModel):
    """The facts that weights cannot show."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    heads: int | None = Field(None, ge=1, description="Attention heads in each layer.")
    activation: Activation | None = Field(None, description="The MLP's activation.")
    attention_scale: Literal["head", "width"] | PositiveFloat | None = Field(
        None,
        description="Scores are divided by the root of the head size or of the width, or multiplied by X.",
    )
    norm: Literal["layernorm", "rmsnorm", "layernorm-unbiased"] | None = Field(
        None, description="The kind of norm. Unbiased divides the variance by n - 1, as torch.var does."
    )
    norm_placement: Literal["pre", "post"] | None = Field(
        None, description="Whether a norm comes before each block, or after its residual sum."
    )
    norm_eps: PositiveFloat | None = Field(None, description="The norm's epsilon.")
    norm_order: Literal["usual", "swapped"] | None = Field(
        None, description="Swapped if a layer's first norm belongs to its MLP."
    )
    final_norm: Literal["yes", "no"] | None = Field(
        None, description="Whether a norm with no weights comes before the head."
    )
    positions: Literal["rotary", "rotary-interleaved", "sinusoidal", "none"] | None = Field(
        None, description="If no table is stored. Rotary pairs a head's halves; interleaved pairs neighbours."
    )
    rotary_base: PositiveFloat | None = Field(None, description="The base of the rotary frequencies.")
    embedding_scale: Literal["width"] | PositiveFloat | None = Field(
        None, description="Token embeddings are multiplied by X, or by the root of the width."
    )
    qkv_order: QkvOrder | None = Field(None, description="The order of queries, keys and values.")
    qkv_layout: Literal["stacked", "interleaved"] | None = Field(
        None, description="A fused QKV holds all heads of one kind together, or each head's three together."
    )
    gate: Literal["first", "second"] | None = Field(
        None, description="Which of a gated MLP's two inputs is activated."
    )
    transposed: str | None = Field(
        None,
        pattern=r"^(none|(qkv|out|mlp)(,(qkv|out|mlp))*)$",
        description="Square matrices that are used as x @ W: none, or some of qkv,out,mlp.",
    )


class ImportSettings(Architecture):
    """Those facts, and where to find evidence for them."""

    source: str | None = Field(
        None,
        description="FILE[:NAME], a .py file or notebook with the model's class, or with a function that "
        "takes the checkpoint's path and returns the loaded module.",
    )
    set: list[str] = Field([], description="NAME=VALUE, for a constructor argument or constant of --source.")
    python: Path | None = Field(
        None, description="The Python or virtual environment that has the packages that --source needs."
    )
    reference: Path | None = Field(
        None, description="A safetensors file of input_ids and the model's logits."
    )
    tokenizer: str | None = Field(
        None, description="A vocabulary or tokenizer file or folder, a hub name, or none."
    )
    chars: Path | None = Field(None, description="The training text, if the vocabulary is sorted(set(text)).")
    text: Path | None = Field(
        None, description="A sample of the training text, to test the options and the vocabulary by loss."
    )
    trust_vocabulary: bool = Field(
        False, description="Keep the vocabulary even if the loss on your text says that it is wrong."
    )
    context: int | None = Field(None, ge=1, description="Tokens that the model was trained to see at once.")

    @field_validator("source", "tokenizer", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @property
    def architecture(self) -> dict[str, Any]:
        """The facts that were given."""
        return {
            name: value for name in Architecture.model_fields if (value := getattr(self, name)) is not None
        }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
