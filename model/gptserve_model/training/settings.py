"""What a training run can be told. Each field is also a flag of `gptserve train`."""

import codecs
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from gptserve_model.chat.template_setting import TemplateSource, template_source
from gptserve_model.config import SIZE_LIMITS
from gptserve_model.devices import DeviceName

Schedule = Literal["linear", "cosine", "wsd"]
Arch = Literal["llama", "gpt2", "sinusoidal", "learned"]

# Each is far beyond any real run. They keep a slip of the hand from overflowing a recipe's arithmetic.
MAX_BATCH, MAX_STEPS, MAX_MINUTES = 1 << 24, 10**18, 10**12
MAX_LEARNING_RATE = 1e30  # An update's factor must fit in a float32.
MIN_LORA_ALPHA, MAX_LORA_ALPHA = 1e-6, 1e6

VALIDATION_SHARE = 0.1


class TrainSettings(BaseModel):
    """The options of a run. For each that is None, `recipe` chooses a value to suit the machine and text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="Budget in steps.")
    minutes: float | None = Field(
        None, gt=0, le=MAX_MINUTES, description="Budget in time. The first to run out ends the run."
    )
    init: str | None = Field(None, description="Fine-tune this checkpoint, Hugging Face folder or hub name.")
    lora: int | None = Field(
        None,
        ge=1,
        le=SIZE_LIMITS["width"],
        description="Train only a LoRA adapter of this rank, such as 16, on the model from --init.",
    )
    lora_alpha: float | None = Field(
        None,
        ge=MIN_LORA_ALPHA,
        le=MAX_LORA_ALPHA,
        description="The adapter is scaled by this over its rank. [default: twice the rank]",
    )

    arch: Arch | None = Field(None, description="The architecture. [default: llama]")
    layers: int | None = Field(None, ge=1, le=SIZE_LIMITS["layers"], description="Transformer blocks.")
    heads: int | None = Field(
        None, ge=1, le=SIZE_LIMITS["heads"], description="Attention heads in each block."
    )
    kv_heads: int | None = Field(
        None, ge=1, le=SIZE_LIMITS["kv_heads"], description="Key and value heads. [default: as --heads]"
    )
    width: int | None = Field(None, ge=1, le=SIZE_LIMITS["width"], description="Size of the residual stream.")
    mlp_width: int | None = Field(
        None, ge=1, le=SIZE_LIMITS["mlp_width"], description="The MLP's hidden size. [default: 3 or 4 widths]"
    )
    context: int | None = Field(
        None, ge=2, le=SIZE_LIMITS["context"], description="Tokens that the model sees at once."
    )
    tokenizer: str | None = Field(
        None,
        min_length=1,
        description="char, a new bpe, or an existing one's file, folder or hub name. [default: char]",
    )
    vocab_size: int | None = Field(
        None, ge=257, le=SIZE_LIMITS["vocab_size"], description="The most tokens in a BPE. [default: 4096]"
    )

    encoding: str | None = Field(
        None, description="Of the text files that are not UTF-8, such as utf-16 or cp1252."
    )
    text_field: str = Field("text", description="The field that holds the text in JSON Lines.")
    read_as: Literal["text", "conversations"] | None = Field(
        None, description="What the files hold. By default, their first records show it."
    )
    chat_template: TemplateSource | None = Field(
        None, description="A Jinja file, to replace the model's chat template. It is saved with the model."
    )
    file_kinds: Literal["all", "prose"] = Field(
        "all", description="What a folder gives: all text and code, or only .txt, .md, .rst and .jsonl."
    )
    validation: float = Field(VALIDATION_SHARE, gt=0, lt=1, description="The share of the text to hold out.")
    split: Literal["spread", "last"] = Field(
        "spread", description="Hold out documents from all through the text, or its last tokens."
    )
    validation_file: list[Path] | None = Field(
        None, description="Validate on this file or folder, and hold nothing out. It may be repeated."
    )
    sample_prompt: str | None = Field(
        None, min_length=1, description="What the samples begin with. By default, some held-out text."
    )

    batch: int | None = Field(
        None, ge=1, le=MAX_BATCH, description="Sequences in each step, over all processes."
    )
    accumulate: int | None = Field(
        None, ge=1, le=MAX_BATCH, description="Passes that a step is split into, to save memory."
    )
    optimizer: Literal["muon", "adamw"] | None = Field(None, description="Muon with AdamW, or AdamW alone.")
    learning_rate: float | None = Field(
        None, gt=0, le=MAX_LEARNING_RATE, description="The optimiser's peak rate."
    )
    schedule: Schedule | None = Field(
        None,
        description="linear falls to zero, wsd does after holding the peak, and cosine falls to a tenth.",
    )
    clip: float = Field(1.0, gt=0, description="The largest norm of a step's gradient.")
    dropout: float | None = Field(None, ge=0, lt=1, description="By default it grows as the text repeats.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto mixes in bfloat16 where the hardware has it."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights, the order of the data and dropout.")
    device: DeviceName = Field("auto", description="auto is CUDA if there is a GPU, and otherwise the CPU.")

    _read_the_template = field_validator("chat_template", mode="before")(template_source)

    @property
    def named_tokenizer(self) -> str | None:
        """The file, folder or hub name of --tokenizer, unless the run makes its own."""
        return None if self.tokenizer in ("char", "bpe") else self.tokenizer

    @field_validator("validation_file")
    @classmethod
    def _nothing_else_held_out(cls, files: list[Path] | None, info: ValidationInfo) -> list[Path] | None:
        if files and (info.data.get("split") == "last" or info.data.get("validation") != VALIDATION_SHARE):
            raise ValueError("it takes the place of --validation and --split, so leave those out")
        return files or None

    @field_validator("tokenizer")
    @classmethod
    def _some_tokenizer(cls, name: str | None) -> str | None:
        if name == "none":
            raise ValueError("training on text needs a tokenizer")
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
            return None if name is None or codecs.lookup(name).name in ("utf-8", "utf-8-sig") else name
        except LookupError:
            raise ValueError("Python has no such text encoding") from None
