"""Fills in what the user left out, from the machine and the corpus."""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict

from gptserve_model.errors import GptserveError
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Dropout, DropoutRates
from gptserve_model.model import Model
from gptserve_model.training.data.conversations.corpus import ConversationCorpus
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.settings import Schedule, TrainSettings

AnyCorpus = Corpus | ConversationCorpus
Kind = Literal["new", "full", "lora"]  # A run trains a new model, all of one from --init, or an adapter.


class Shape(NamedTuple):
    """The default sizes of a model and of a step."""

    layers: int
    width: int
    context: int
    step_tokens: int


# The constants from here on were set by hand. benchmarks/training/ measures the CPU's as a whole.
CPU_SHAPE = Shape(4, 128, 128, 2048)
# In so short a time, a smaller model gets further, because it reads three times as much.
BRIEF_MINUTES, BRIEF_CPU_SHAPE = 0.25, Shape(2, 96, 128, 2048)
# A GPU gets the first shape whose key, in tokens, the corpus reaches. The largest is GPT-2's.
GPU_SHAPES = {
    10**9: Shape(12, 768, 1024, 1 << 18),
    10**8: Shape(8, 512, 512, 1 << 16),
    0: Shape(6, 384, 256, 1 << 14),
}
# Work is parameters times tokens. These bound a run that has no budget, to a few minutes on a CPU.
CPU_RUN_WORK, GPU_RUN_WORK = 10**13, 5 * 10**17
# Beyond these, a model mostly learns the text by heart.
MAX_EPOCHS: dict[Kind, int] = {"new": 20, "full": 3, "lora": 2}
MICRO_BATCH_WORK = {"cpu": 10**11, "gpu": 10**12}  # This bounds the memory of one forward pass.
WARMUP_STEPS = {"muon": 3, "adamw": 100}  # AdamW needs longer, because its second moments start at zero.
MIN_STEPS = 50
SHORT_RUN_STEPS = 1000  # Gradients go stale so fast in a short run that it gains from less momentum.
WSD_DECAY_SHARE = 0.6  # The schedule is warmup, stable, decay, and this share of the budget is the decay.
PEAK_LEARNING_RATES: dict[Kind, dict[str, float]] = {
    "new": {"muon": 0.03, "adamw": 1e-3},
    "full": {"muon": 3e-3, "adamw": 1e-4},
    "lora": {"muon": 3e-3, "adamw": 1e-3},
}
# A step of conversations holds about this many tokens, and a small set is cut into at least so many steps.
CONVERSATION_STEP_TOKENS = {"cpu": 512, "gpu": 8192}
MIN_EPOCH_STEPS = 40


class MuonRecipe(BaseModel):
    """The details of Muon's steps. The defaults are for fine-tuning, and for a state that names none."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    first_momentum: float = 0.8
    adam_rate_share: float = 0.13  # AdamW takes the other tensors, at this share of Muon's rate.
    normalizes_rows: bool = False  # As in NorMuon, each output of a matrix then changes about equally.


class Recipe(BaseModel):
    """Everything that decides a run's steps. It is saved, so a resumed run does not depend on defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: int | None
    minutes: float | None
    context: int
    batch: int
    accumulate: int
    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    warmup_steps: int
    schedule: Schedule
    clip: float
    dropout: float | None
    dropout_sites: tuple[str, ...]
    bfloat16: bool
    seed: int
    muon: MuonRecipe = MuonRecipe()

    def progress(self, step: int, seconds: float) -> float:
        """The share of the budget that is spent."""
        shares = [
            step / self.steps if self.steps else 0.0,
            seconds / 60 / self.minutes if self.minutes else 0.0,
        ]
        return min(1.0, max(shares))

    def rate_share(self, step: int, progress: float) -> float:
        """The share of the peak learning rate for the step after `step`."""
        decay = {
            "linear": 1 - progress,
            "cosine": 0.55 + 0.45 * math.cos(math.pi * progress),
            "wsd": min(1.0, (1 - progress) / WSD_DECAY_SHARE),
        }[self.schedule]
        return min(1.0, (step + 1) / self.warmup_steps) * decay

    def dropout_after(self, epochs: float, authors: DropoutRates) -> DropoutRates:
        """The rates that the user gave, or else those of the model's author, or else as much as is needed."""
        if self.dropout is None and authors != DropoutRates():
            return authors
        # Dropout only slows learning until the text has been seen several times.
        share = min(0.2, 0.05 * (epochs // 4)) if self.dropout is None else self.dropout
        return DropoutRates(**dict.fromkeys(self.dropout_sites, share))


def make_recipe(
    settings: TrainSettings, model: Model, corpus: AnyCorpus, device: str, processes: int
) -> Recipe:
    """Choose all that `settings` leaves open, for a new model or for fine-tuning."""
    kind: Kind = "lora" if settings.lora else "full" if settings.init else "new"
    is_text, gpu = isinstance(corpus, Corpus), device == "cuda"
    if isinstance(corpus, Corpus):
        context, batch = _text_sizes(settings, model, corpus, device)
        sequence_tokens = float(context)
    else:
        context, sequence_tokens = corpus.longest, corpus.training_tokens / len(corpus.training)
        batch = _conversations_in_step(settings, corpus, device)
    batch = settings.batch or max(processes, batch)
    if batch < processes:
        raise GptserveError(f"--batch {batch} cannot be shared among {processes} processes")
    tokens = min(
        (GPU_RUN_WORK if gpu else CPU_RUN_WORK) // model.parameters,
        MAX_EPOCHS[kind] * corpus.training_tokens,
    )
    if not is_text:  # Each conversation was put there to be learnt, whereas a text may be any large sample.
        tokens = max(tokens, corpus.training_tokens)
    usual_steps = max(MIN_STEPS, math.ceil(tokens / (batch * sequence_tokens)))
    steps = settings.steps or (None if settings.minutes else usual_steps)
    step_work = batch * context * model.parameters / processes
    passes = math.ceil(step_work / MICRO_BATCH_WORK["gpu" if gpu else "cpu"]) if is_text else 1
    optimizer = settings.optimizer or ("adamw" if kind == "full" else "muon")
    is_new_with_muon = kind == "new" and optimizer == "muon"
    is_short = (steps or math.inf) < SHORT_RUN_STEPS or (settings.minutes or math.inf) < 1
    muon = MuonRecipe(first_momentum=0.7 if is_short else 0.8, adam_rate_share=0.2, normalizes_rows=True)
    own_dropout = {"sinusoidal": ("embedding", "attention", "residual"), "learned": ("residual",)}.get(
        settings.arch or ""
    )
    return Recipe(
        steps=steps,
        minutes=settings.minutes,
        context=context,
        batch=batch,
        accumulate=settings.accumulate or passes,
        optimizer=optimizer,
        learning_rate=settings.learning_rate or PEAK_LEARNING_RATES[kind][optimizer],
        warmup_steps=max(1, min(WARMUP_STEPS[optimizer], (steps or 100) // 10)),
        schedule=settings.schedule or ("wsd" if is_new_with_muon else "linear"),
        clip=settings.clip,
        dropout=0.1 if own_dropout and settings.dropout is None else settings.dropout,
        dropout_sites=own_dropout or _dropout_sites(model.graph, settings),
        bfloat16=settings.precision == "bfloat16" or (settings.precision == "auto" and has_bfloat16(device)),
        seed=settings.seed,
        muon=muon if is_new_with_muon else MuonRecipe(),
    )


def _text_sizes(settings: TrainSettings, model: Model, corpus: Corpus, device: str) -> tuple[int, int]:
    """The length of a window, and the usual number of them in a step."""
    _, _, usual_context, step_tokens = default_shape(settings, corpus, device)
    context = model.graph.context
    if settings.init:
        if (settings.context or 0) > context:
            raise GptserveError(f"--context {settings.context} is more than the model's own {context}")
        context = settings.context or max(2, min(context, 2 * usual_context, corpus.training_tokens // 4))
    corpus.check_size(context)
    if settings.minutes and settings.minutes < 1:  # A short run gains more from more steps.
        step_tokens //= 2
    return context, min(step_tokens, corpus.training_tokens // 4) // context


def _conversations_in_step(settings: TrainSettings, corpus: ConversationCorpus, device: str) -> int:
    step_tokens = CONVERSATION_STEP_TOKENS["gpu" if device == "cuda" else "cpu"]
    if not settings.init:
        step_tokens = default_shape(settings, corpus, device).step_tokens
    count = len(corpus.training)
    return max(2, min(round(step_tokens * count / corpus.training_tokens), count // MIN_EPOCH_STEPS))


def _dropout_sites(graph: Graph, settings: TrainSettings) -> tuple[str, ...]:
    """The places that the graph marks. Attention is one if its author used it, or if there is no other."""
    sites: list[str] = sorted({node.place for node in graph.nodes if isinstance(node, Dropout)})
    if graph.layers and (graph.dropout.attention or not sites):
        sites.append("attention")
    if settings.dropout and not sites:
        raise GptserveError(f"--dropout cannot be used, because {settings.init} has no place for it")
    return tuple(sites)


def has_bfloat16(device: str) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulation is many times slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    allowed = device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(
        allowed and torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def default_shape(settings: TrainSettings, corpus: AnyCorpus, device: str) -> Shape:
    """The sizes that suit this device, this budget and this much text."""
    if device != "cuda":
        return BRIEF_CPU_SHAPE if (settings.minutes or math.inf) < BRIEF_MINUTES else CPU_SHAPE
    return next(shape for least, shape in GPU_SHAPES.items() if corpus.training_tokens >= least)
