"""The model and the corpus of a run that is taught conversations."""

from dataclasses import replace
from datetime import date
from functools import partial

import torch

from gptserve_model.errors import GptserveError
from gptserve_model.info import ModelInfo
from gptserve_model.model import Model
from gptserve_model.training.data.conversations.corpus import (
    DEFAULT_MAX_CONTEXT,
    ConversationCorpus,
    ConversationFiles,
)
from gptserve_model.training.data.conversations.plain_texts import characters_in, new_tokenizer
from gptserve_model.training.data.conversations.recognising import holds_conversations
from gptserve_model.training.data.conversations.tuned_model import ready_to_chat
from gptserve_model.training.data.corpus import own_defaults
from gptserve_model.training.data.given_tokenizer import given_tokenizer
from gptserve_model.training.data.sources import Sources
from gptserve_model.training.data.texts import Texts
from gptserve_model.training.new_model import new_model
from gptserve_model.training.settings import TrainSettings

MIN_NEW_CONTEXT = 256  # Set by hand, so that a model of very short conversations can hold a few turns more.


def conversation_files(
    sources: Sources, opened: Texts, settings: TrainSettings, is_chat_model: bool = False
) -> ConversationFiles | None:
    """The run's files, or None if they hold plain text."""
    if holds_conversations(opened.files, settings, is_chat_model):
        return ConversationFiles.of(sources, opened)
    if settings.chat_template:
        raise GptserveError(f"--chat-template is for conversations, and {sources.name} is read as plain text")
    return None


def tuned_for_chat(
    files: ConversationFiles, settings: TrainSettings, model: Model
) -> tuple[Model, ConversationCorpus]:
    """The model from --init, with the template and the EOS ids that it will be saved with."""
    info, corpus = _prepared(files, settings, model.info)
    return replace(model, defaults=info.defaults), corpus


def new_for_chat(
    files: ConversationFiles, settings: TrainSettings, name: str, device: torch.device
) -> tuple[Model, ConversationCorpus]:
    """A model with random weights. Unless --context is given, its context holds the longest example."""
    if given := given_tokenizer(settings, None):
        tokenizer, defaults = given.tokenizer, given.defaults
    else:
        tokenizer = new_tokenizer(files, settings)
        defaults = own_defaults(tokenizer)
    most_context = settings.context or DEFAULT_MAX_CONTEXT
    info = ModelInfo(name, max(tokenizer.ids) + 1, most_context, (), tokenizer, defaults)
    info, corpus = _prepared(files, settings, info)
    needed = max(corpus.longest, len(corpus.sample_prompt) + 1)
    context = settings.context or max(MIN_NEW_CONTEXT, 1 << (needed - 1).bit_length())
    model = new_model(name, settings.model_copy(update={"context": context}), corpus, device, info.defaults)
    return model, corpus


def _prepared(
    files: ConversationFiles, settings: TrainSettings, model: ModelInfo
) -> tuple[ModelInfo, ConversationCorpus]:
    characters = partial(characters_in, files.training + files.validation)
    model = ready_to_chat(model, settings.chat_template, characters)
    return model, ConversationCorpus(files, settings, model, date.today())
