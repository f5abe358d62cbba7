"""From a checkpoint and its author's code to a recorded model, or to one round of questions."""

import ast
import logging
from contextlib import suppress

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError, RecordingError
from gptserve_model.formats.checkpoint import text_metadata
from gptserve_model.formats.torch_files import Saved, read_saved
from gptserve_model.importing.modules.adopting import language_module
from gptserve_model.importing.modules.conventions import CannotCall, Found
from gptserve_model.importing.modules.models import in_precision_of
from gptserve_model.importing.recording.record import record
from gptserve_model.importing.settings import flag
from gptserve_model.importing.source.building import Build, Builder
from gptserve_model.importing.source.classes import (
    FUNCTION_ADVICE,
    SHORTEST_PROBE_TOKENS,
    explained,
    fitted_class,
    refuse_random_tensors,
    running_build,
)
from gptserve_model.importing.source.constructing import SETTINGS_PARAMETER
from gptserve_model.importing.source.context import Context, context_of_class, context_of_module
from gptserve_model.importing.source.functions import call_function
from gptserve_model.importing.source.job import Job, Recipe
from gptserve_model.importing.source.judging import Judge, Questions
from gptserve_model.importing.source.loader import Project
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.values import UNKNOWN_CONTEXT, Trial, find, quantity_of
from gptserve_model.importing.verifying.evidence import Evidence, Subject
from gptserve_model.importing.verifying.losses import WINDOW_TOKENS
from gptserve_model.importing.vocabularies import NoVocabulary, Vocabulary, choose_vocabulary
from gptserve_model.language_module import LanguageModule
from gptserve_model.model import Model
from gptserve_model.storage.files import read_when_whole

log = logging.getLogger(__name__)
TESTED_MATRICES = 6  # With the embedding, these last ones show whether a model has been trained.


class Investigation:
    """Refusals come first, then every question at once, and only then the recording."""

    def __init__(self, job: Job) -> None:
        self._job, self._project = job, Project(job.source)
        self._questions = Questions()
        self._saved = Saved({}, {})
        self._vocabulary = Vocabulary(None, GenerationDefaults())
        self._evidence = Evidence(job.settings.model_copy(update={"text": None}), None)
        self._class_name: str | None = None
        self._trial: Trial = {}

    def run(self) -> Model | Recipe:
        try:
            lm = self._by_function() if self._names_a_function() else self._by_class()
        except CannotCall as error:
            cause = error.__cause__
            if isinstance(cause, NameError | ModuleNotFoundError):
                raise ModelError(explained(cause)) from None
            raise ModelError(
                f"its module gives no logits for a batch of token ids: {explained(cause or error)}. Have "
                "--source name a function that wraps it in a module whose forward takes [batch, tokens] ids"
            ) from None
        self._evidence.test_vocabulary(_subject(lm), self._vocabulary.is_stored)
        return self._recorded(lm)

    def _names_a_function(self) -> bool:
        """A name that the file only imports is taken for a class if it is capitalised."""
        job = self._job
        kinds = [
            type(s) for s in self._project.file(job.source).statements if getattr(s, "name", "") == job.name
        ]
        if kinds or not job.name:
            return bool(kinds) and kinds[-1] is not ast.ClassDef
        return not job.name[0].isupper()

    def _by_function(self) -> LanguageModule:
        job = self._job
        assert job.name
        with suppress(ModelError):  # The function may well read a file that we cannot.
            self._saved = read_saved(job.checkpoint)
        name, known = job.name, job.known(self._saved)
        module = read_when_whole(
            job.checkpoint, lambda path: call_function(self._project, name, path, known.given)
        )
        self._warn_of_idle_flags(set())
        context = context_of_module(known, module)
        lm = language_module(module, context.tokens if context else SHORTEST_PROBE_TOKENS)
        self._open_vocabulary(lm.vocab_size)
        self._test_context(_subject(lm), context)
        self._ask()
        return lm

    def _by_class(self) -> LanguageModule:
        job = self._job
        self._saved = read_saved(job.checkpoint)
        builder = Builder(self._project, job.known(self._saved))
        if job.name and not isinstance(builder.lookup(job.name), type):
            raise ModelError(f"{job.source.name} defines no class or function {job.name}")
        self._class_name, build = fitted_class(builder, job.name)
        context = context_of_class(builder, builder.load(build.trial))
        if not context and "context" in build.settings:  # It is asked for, and long tables are slow to make.
            shorter = builder.build(build.trial | {"context": UNKNOWN_CONTEXT})
            build = shorter if shorter.fits else build
        build, found = running_build(builder, build, context.tokens if context else None)
        self._refuse_unused(builder, build)
        self._warn_of_idle_flags({setting.quantity for setting in build.settings.values()})
        refuse_random_tensors(builder, build, found)
        self._open_vocabulary(found.vocab_size)
        build, found = self._without_padding(builder, build, found, context)

        tokens = context.tokens if context else UNKNOWN_CONTEXT
        subject = _subject(found.language_module(tokens))
        judge = Judge(builder, build, found, self._evidence)
        longest = min(tokens, subject.longest_input or tokens)
        judge.settle(self._evidence.scorer(subject), longest, self._questions)
        self._trial = judge.trial
        module = builder.load(self._trial).module
        assert module is not None
        lm = language_module(module, tokens) if context else None
        self._test_context(_subject(lm) if lm else subject, context)
        self._ask()
        assert lm
        return lm

    def _without_padding(
        self, builder: Builder, build: Build, found: Found, context: Context | None
    ) -> tuple[Build, Found]:
        """A class that pads its vocabulary and then cuts the logits back fits with several sizes."""
        tokenizer = self._vocabulary.tokenizer
        size = max(tokenizer.ids) + 1 if tokenizer else found.vocab_size - 1
        for key, setting in build.settings.items():
            is_found = key in build.trial or setting.origin == "guess"
            if setting.quantity != "vocab_size" or not is_found or size == found.vocab_size:
                continue
            with suppress(ModelError):
                smaller = running_build(
                    builder, builder.load(build.trial | {key: size}), context.tokens if context else None
                )
                if smaller[1].vocab_size == size and tokenizer:
                    return smaller
                if smaller[1].vocab_size == size:
                    self._questions.flags.append(f"--set {setting.name}=VALUE (without its padding)")
        return build, found

    def _open_vocabulary(self, size: int) -> None:
        job = self._job
        try:
            self._vocabulary = choose_vocabulary(job.checkpoint, self._saved, size, job.settings)
        except NoVocabulary as error:
            self._questions.vocabulary = str(error)
        else:
            self._evidence = Evidence(job.settings, self._vocabulary.tokenizer)

    def _test_context(self, subject: Subject, context: Context | None) -> None:
        finding = None
        if context and context.weak_origin:
            finding = self._evidence.test_context(subject, context.weak_origin)
        if finding or not context:
            self._questions.flags.insert(0, "--context N")
            self._questions.findings += filter(None, [finding])

    def _ask(self) -> None:
        questions, evidence = self._questions, self._evidence
        if not questions.flags:
            if questions.vocabulary:
                raise ModelError(questions.vocabulary)
            return
        why = "neither the checkpoint nor its code shows all that changes the output"
        if questions.findings:
            why = "; and ".join(questions.findings)
        elif questions.flags != ["--context N"]:
            why += (
                ", and no value clearly wins on your text"
                if evidence.has_own_text
                else ", and there is no --text to try values on"
            )
        lines = [f"{why}. Give the values that you trained with:", *(f"  {flag}" for flag in questions.flags)]
        if evidence.unproven:
            lines.append(f"Check these too, and --set any that is wrong: {'; '.join(evidence.unproven)}.")
        if questions.vocabulary:
            lines.append(f"Also, {questions.vocabulary}.")
        if self._class_name and questions.flags != ["--context N"]:
            lines.append(f"Or {FUNCTION_ADVICE}.")
        raise ModelError("\n".join(lines))

    def _refuse_unused(self, builder: Builder, build: Build) -> None:
        used = [*(setting.name for setting in build.settings.values()), *builder.known.constants.values]
        for text in self._job.settings.set:
            name = text.partition("=")[0].strip()
            is_read = any(find({name: 1}, other) is not MISSING for other in used)
            if not is_read and not SETTINGS_PARAMETER.fullmatch(name) and quantity_of(name) != "context":
                raise ModelError(f"--set {name}: {self._class_name} has no such argument or constant")

    def _warn_of_idle_flags(self, quantities: set[str | None]) -> None:
        for name in self._job.settings.architecture.keys() - quantities:
            log.warning("%s has no effect, because the code in --source settles that.", flag(name))

    def _recorded(self, lm: LanguageModule) -> Model | Recipe:
        job, tokenizer, defaults = self._job, self._vocabulary.tokenizer, self._vocabulary.defaults
        own, built = ("your own class", "your class as built here")
        try:
            if not job.record:
                raise RecordingError("it was asked for")
            recording = record(lm)
        except RecordingError as error:
            self._evidence.conclude(job.checkpoint.name, f"is run by {own}", f"is run by {built}")
            metadata = text_metadata(tokenizer, defaults)
            return Recipe(
                class_name=self._class_name, trial=self._trial, context=lm.context, text_metadata=metadata,
                reason=str(error),
            )  # fmt: skip
        extent = f"{recording.tokens_compared:,} tokens, its whole context"
        if recording.tokens_compared < lm.context:
            extent = (
                f"{recording.tokens_compared:,} tokens, with its masks and tables read for all {lm.context:,}"
            )
        how = f"over {extent}: log-probabilities differ by at most {recording.error:.1e}"
        self._evidence.conclude(job.checkpoint.name, f"matches {own} {how}", f"agrees with {built} {how}")
        model = Model(job.checkpoint.stem, recording.graph, recording.weights, tokenizer, defaults)
        return in_precision_of(self._saved.tensors.values(), model)


def _subject(lm: LanguageModule) -> Subject:
    matrices = [parameter.detach() for parameter in lm.module.parameters() if parameter.ndim == 2]
    work, longest = sum(parameter.numel() for parameter in lm.module.parameters()), None
    if lm.last_logits:  # It is run once for each token.
        work, longest = work * WINDOW_TOKENS // 2, WINDOW_TOKENS
    tested = [*matrices[:1], *matrices[-TESTED_MATRICES:]]
    return Subject(lambda _: lm.logits, lm.vocab_size, lm.context, work, tested, longest)
