"""A run's conversations as memory-mapped examples, split for training and validation."""

import hashlib
import logging
from dataclasses import dataclass
from datetime import date

import numpy as np

from gptserve_model.chat.prompts import ChatPrompts, Conversation
from gptserve_model.errors import GptserveError, TextError
from gptserve_model.info import ModelInfo
from gptserve_model.training.data.cache_entries import Create, cached
from gptserve_model.training.data.conversations.dialogue import naming
from gptserve_model.training.data.conversations.holding_out import split_conversations
from gptserve_model.training.data.conversations.rendering import Renderer
from gptserve_model.training.data.conversations.store import Conversations, Store, write_store
from gptserve_model.training.data.sources import Sources, counted
from gptserve_model.training.data.texts import TextFile, Texts
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)

RENDERING_VERSION = 3  # Raise it whenever the same files would give other examples.
# Set by hand. It holds nearly all of the usual chat sets' conversations, and one of them fits in a laptop's
# memory, which a model's own context of 32,768 or more would not.
DEFAULT_MAX_CONTEXT = 2048


@dataclass(frozen=True)
class ConversationFiles:
    """The files of a run that is taught conversations."""

    name: str  # Messages call them this.
    training: list[TextFile]
    validation: list[TextFile]

    @classmethod
    def of(cls, sources: Sources, opened: Texts) -> "ConversationFiles":
        count = len(sources.files)
        return cls(sources.name, opened.files[:count], opened.files[count:])


class ConversationCorpus:
    """The examples of a run. `training` and `validation` have an item for each conversation."""

    def __init__(
        self, files: ConversationFiles, settings: TrainSettings, model: ModelInfo, today: date
    ) -> None:
        """`model` must be `ready_to_chat`. A template that writes the date gets `today`."""
        assert model.tokenizer
        if (settings.context or 0) > model.context:
            raise GptserveError(f"--context {settings.context} is more than the model's own {model.context}")
        self.name = files.name
        self.tokenizer = model.tokenizer
        self.today = today
        self.context = settings.context or min(model.context, DEFAULT_MAX_CONTEXT)  # No example is longer.
        store = self._store(files, model)
        self._check_omissions(store, settings, model)
        split = split_conversations(store.table["summary"], settings, bool(files.validation))
        self.training = Conversations(store, split.training)
        self.validation = Conversations(store, split.validation)
        self._check_split(files)
        if copies := len(store.table) - len(self.training) - len(self.validation):
            log.warning("Left out, as copies of held-out ones: %s.", counted(copies, "conversation"))
        self.training_tokens = int(self.training.sizes.sum())
        self.longest = store.longest
        digest = hashlib.sha256()
        for array in (*store.arrays, split.training.astype("<i8"), split.validation.astype("<i8")):
            digest.update(array.data)
        self.digest = digest.hexdigest()  # It is of the tokens, so the files may be moved or saved again.
        self.sample_prompt = self._sample_prompt(settings.sample_prompt, model)
        log.info(
            "%s conversations to learn and %s to validate on. The longest example has %s tokens.",
            f"{len(self.training):,}", f"{len(self.validation):,}", f"{self.longest:,}",
        )  # fmt: skip

    def check_size(self, context: int) -> None:
        """Refuse a context that would cut an example."""
        if context < self.longest:
            raise TextError(f"{self.name}: an example of {self.longest} tokens needs more than {context}")

    def _store(self, files: ConversationFiles, model: ModelInfo) -> Store:
        defaults, every_file = model.defaults, files.training + files.validation
        chat = (defaults.chat_template, defaults.chat_tokens, defaults.eos_ids, self.tokenizer.definition)
        today = self.today if "strftime_now" in (defaults.chat_template or "") else None
        # The files' names are in the key, since the entry's warnings name them.
        names = [(str(file.name), file.encoding) for file in every_file]
        key = ("conversations", RENDERING_VERSION, chat, today, self.context, names, len(files.training))

        def write(create: Create) -> None:
            write_store(create, Renderer(model, self.context, self.today), files.training, files.validation)

        return cached(key, every_file, write, Store)

    def _check_omissions(self, store: Store, settings: TrainSettings, model: ModelInfo) -> None:
        """Losing over half of a set changes what it teaches, so that needs an explicit --context."""
        omissions = store.omissions
        omissions.report(self.context)
        too_long = omissions.counts.get("too_long", 0)
        if too_long <= len(store.table) or (settings.context and len(store.table)):
            return
        needed = omissions.needed_context
        advice = ["shorten them"]
        if self.context < model.context:
            advice.append(f"give --context {min(needed, model.context)}")
        else:
            advice.append("choose a model with a longer context")
        if len(store.table):
            advice.append(f"give --context {self.context} to train on the others")
        raise TextError(
            f"{self.name}: {too_long:,} of {omissions.conversations:,} conversations do not fit in "
            f"{self.context:,} tokens, and need up to {needed:,}; {', or '.join(advice)}"
        )

    def _check_split(self, files: ConversationFiles) -> None:
        if not self.training:
            others = ", apart from those of --validation-file" if self.validation else ""
            raise TextError(f"{self.name}: there is no conversation with an answer to learn{others}")
        if not self.validation and files.validation:
            raise TextError("--validation-file has no conversation with an answer that could be learnt")
        if not self.validation:
            raise TextError(
                f"{self.name}: there is only one distinct conversation to learn, so none is left to "
                "validate on; add another, or give --validation-file"
            )

    def _sample_prompt(self, question: str | None, model: ModelInfo) -> list[int]:
        """The served prompt for the user's question, or else the first one that is held out."""
        if question is None:
            example = self.validation[0][0]
            prompt: list[int] = example.ids[: np.argmax(example.has_loss)].tolist()
            return prompt
        with naming("--sample-prompt"):
            prompt = ChatPrompts(model, self.today).encode(
                Conversation([{"role": "user", "content": question}])
            )
            if len(prompt) >= model.context:
                raise TextError(f"its {len(prompt)} tokens leave no room in the context of {model.context}")
        return prompt
