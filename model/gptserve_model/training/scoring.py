"""How well a model predicts a file: all of a text, or the answers of conversations."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import torch

from gptserve_model.errors import GptserveError, ModelError, TextError
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import Tokenizer, byte_count
from gptserve_model.training.data.conversations.dialogue import read_dialogues
from gptserve_model.training.data.conversations.omissions import Omissions
from gptserve_model.training.data.conversations.recognising import holds_conversations
from gptserve_model.training.data.conversations.rendering import Renderer
from gptserve_model.training.data.given_tokenizer import given_tokenizer
from gptserve_model.training.data.texts import TextFile, open_texts, pieces
from gptserve_model.training.evaluation import batches_of, total_loss, windows_of
from gptserve_model.training.feeds import Conversation, Packer
from gptserve_model.training.passes.loss import Batch, Loss
from gptserve_model.training.settings import TrainSettings


@dataclass(frozen=True)
class Score:
    """How well a model predicts some tokens. The loss is in nats per token."""

    loss: float
    perplexity: float
    bits_per_byte: float


def score_file(model: Model, path: Path, settings: TrainSettings, device: str) -> Score:
    """Score a file that is read as a run with these settings would read it."""
    context = settings.context or model.graph.context
    if context > model.graph.context:
        raise GptserveError(f"--context {context} is more than the model's own {model.graph.context}")
    with open_texts([path], settings.encoding, settings.text_field) as texts:
        if holds_conversations(texts.files, settings, bool(model.defaults.chat_template)):
            return _score_answers(model, texts.files[0], context, device)
        given = given_tokenizer(settings, model.info)
        text = "".join(pieces(texts.parts(), given.separator if given else ""))
    return score_text(model, text, device, context)


def score_text(model: Model, text: str, device: str, context: int | None = None) -> Score:
    """Score all of `text` in float32, in consecutive windows. By default they fill the model's context."""
    tokenizer = _tokenizer_of(model)
    ids = tokenizer.encode(text)
    size = byte_count(tokenizer, ids[1:])
    if not size:
        raise TextError("the text is too short to score: it needs two tokens or more")
    windows = windows_of(torch.tensor(ids), context or model.graph.context)
    return _score(model, batches_of(windows, torch.device(device)), size, device)


def _score_answers(model: Model, file: TextFile, context: int, device: str) -> Score:
    """The loss is on the tokens that training would learn."""
    tokenizer = _tokenizer_of(model)
    if not (model.defaults.chat_template and model.defaults.eos_ids):
        missing = "EOS token" if model.defaults.chat_template else "chat template"
        raise ModelError(f"{file.name} holds conversations, and {model.name} has no {missing} for them")
    conversations: list[Conversation] = []
    omissions = Omissions()
    for where, _, rendering in Renderer(model.info, context, date.today()).render(read_dialogues([file])):
        omissions.conversations += 1
        for kind in rendering.omitted:
            omissions.add(kind, where)
        if rendering.examples:
            conversations.append(rendering.examples)
    omissions.report(context)
    answers = (example.ids[example.has_loss].tolist() for examples in conversations for example in examples)
    size = sum(byte_count(tokenizer, ids) for ids in answers)
    if not size:
        raise TextError(f"{file.name} has no answer to score")
    return _score(model, Packer(model.graph, torch.device(device)).passes(conversations), size, device)


def _score(model: Model, batches: Iterable[Batch], size: int, device: str) -> Score:
    """`size` is the number of bytes that the tokens with a loss spell."""
    tensors = {name: tensor.to(device) for name, tensor in model.tensors().items()}
    total, count = total_loss(Loss(model.graph, tensors), batches, torch.device(device))
    perplexity = math.exp(min(total / count, math.log(sys.float_info.max)))  # A diverged model's overflows.
    return Score(total / count, perplexity, total / size / math.log(2))


def _tokenizer_of(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise ModelError(f"{model.name} has no tokenizer, so it cannot score text")
    return model.tokenizer
