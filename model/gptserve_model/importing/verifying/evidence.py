"""Tests an import by loss, and keeps the list of what nothing has proven."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor

from gptserve_model.errors import ModelError
from gptserve_model.importing.inferring.assembly import Answers, as_flags, relevant
from gptserve_model.importing.inferring.roles import Roles
from gptserve_model.importing.settings import ImportSettings, flag
from gptserve_model.importing.verifying.losses import WINDOW_TOKENS, Predict, Sample, Scorer
from gptserve_model.importing.verifying.plausibility import failing_length, judge_answers
from gptserve_model.importing.verifying.samples import english_sample, own_sample
from gptserve_model.importing.verifying.vocabulary_fit import looks_trained, measure_fit
from gptserve_model.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DECIDING_TOKENS = 512  # with less of the user's text, the English sample tells values apart better
LEAST_COVERAGE = 0.5  # a vocabulary of words may lack a fifth of a text, and is still the right one


@dataclass(frozen=True)
class Subject:
    """A model as the tests by loss see it."""

    predictor: Callable[[int], Predict]  # It takes the length of the longest input.
    vocab_size: int
    context: int
    work: int  # This is what a token costs, in parameters.
    matrices: list[Tensor]  # These are a few of its weights.
    longest_input: int | None = None  # A model that is slow on long inputs is tested on short ones.


class Evidence:
    """The texts that an import can be tested on, and what those tests leave unproven."""

    def __init__(self, settings: ImportSettings, tokenizer: Tokenizer | None) -> None:
        self.unproven: list[str] = []
        self.messages: list[tuple[int, str]] = []  # These are the level and text of what the tests logged.
        self._settings = settings
        self._own: Sample | None = None
        self._has_tokenizer = tokenizer is not None
        if tokenizer and (path := settings.text or settings.chars):
            self._own, coverage = own_sample(path, tokenizer, may_be_alphabet=not settings.text)
            if coverage < LEAST_COVERAGE:
                self._refuse_vocabulary(f"it has tokens for only {coverage:.0%} of {path.name}")
        elif settings.text:
            log.warning("With --tokenizer none, no loss can be measured on --text.")
        self.sample = self._own  # the one that decides between values
        if tokenizer and (not self._own or len(self._own.ids) < DECIDING_TOKENS):
            self.sample = english_sample(tokenizer) or self._own

    @property
    def inputs(self) -> str:
        """All that the tests take from the user's text, which may be a pipe and so has no useful stamp."""
        return repr((self._own, self.sample, self.unproven))

    @property
    def has_own_text(self) -> bool:
        return self._own is not None

    @property
    def sample_name(self) -> str:
        return self.sample.name if self.sample else "no text"

    def scorer(self, subject: Subject) -> Scorer | None:
        return _scorer(self.sample, subject) if self.sample else None

    def conclude(self, name: str, plain: str, qualified: str) -> None:
        """Says `plain` of the checkpoint if all is proven, and otherwise `qualified` and what is not."""
        if unproven := "; ".join(self.unproven):
            self.report(logging.WARNING, f"{name} {qualified}. Unproven: {unproven}.")
        else:
            self.report(logging.INFO, f"{name} {plain}.")

    def report(self, level: int, message: str) -> None:
        """Log a result, and keep it for the starts that skip the tests."""
        self.messages.append((level, message))
        log.log(level, "%s", message)

    def test_answers(
        self,
        roles: Roles,
        answers: Answers,
        subject: Subject,
        names: Collection[str],
        vouched: Collection[str],
    ) -> list[str]:
        """Refuses an answer that loss rules out, unless it is `vouched` for. Gives the unconfirmed."""
        names = [name for name in relevant(answers) if name in names]
        if not self.sample:
            return names
        verdicts = judge_answers(roles, answers, names, _scorer(self.sample, subject))
        refuted = [n for n, v in verdicts.items() if answers[n] not in v.contenders and not v.is_contested]
        if refuted:  # one wrong value makes others look wrong too, so only the likeliest is blamed
            name = min(refuted, key=lambda name: min(verdicts[name].losses.values()))
            used = as_flags({name: answers[name]})
            finding = f"the loss on {self.sample.name} speaks against {used} ({verdicts[name].table})"
            if name in vouched:
                self.report(logging.WARNING, f"Check {flag(name)}: {finding}.")
            else:
                raise ModelError(
                    f"{finding}, which is what nanoGPT does. Give --source with the model.py that you "
                    f"trained with, or {flag(name)} with the right value"
                )
        return [name for name, verdict in verdicts.items() if verdict.contenders != [answers[name]]]

    def test_context(self, subject: Subject, origin: str) -> str | None:
        """Loss can show that a context is longer than training's, but never that it is the same."""
        scorer = self.scorer(subject)
        if length := scorer and failing_length(subject.predictor, scorer):
            return (
                f"its context would be {subject.context:,} ({origin}), but the loss on {self.sample_name} "
                f"rises within {length:,} tokens"
            )
        self.unproven.append(f"a context of {subject.context:,} ({origin})")
        return None

    def test_vocabulary(self, subject: Subject, is_stored: bool) -> None:
        """Shows the loss, and refuses a vocabulary that does not explain the user's own text."""
        sample = self._own or self.sample
        if not sample:
            if self._has_tokenizer and not is_stored:
                self.unproven.append("the vocabulary (there is no --text to try it on)")
            return
        predict = subject.predictor(min(subject.context, WINDOW_TOKENS))
        fit = measure_fit(predict, _scorer(sample, subject), subject.matrices)
        loss = f"loss on {sample.name} is {fit.loss:.2f} nats a token"
        self.report(logging.INFO, f"The {loss}; counting its tokens would give {fit.unigram_loss:.2f}.")
        if fit.objection and sample.own:
            self._refuse_vocabulary(f"the {loss}, and {fit.objection}")
        elif (fit.objection or not fit.explained) and not is_stored:
            if not looks_trained(subject.matrices):
                reason = "the weights look untrained"
            elif sample.own:
                reason = "the model does not clearly predict your text"
            else:
                reason = "the model does poorly on English; give --text to try it on your own"
            self.unproven.append(f"the vocabulary ({reason})")

    def _refuse_vocabulary(self, finding: str) -> None:
        if self._settings.trust_vocabulary:
            self.unproven.append(f"the vocabulary ({finding})")
            return
        advice = "Give the tokenizer that the model was trained with, and a sample of its training text"
        if self._settings.chars:
            advice = (
                "--chars needs the whole of the training text, and a vocabulary that was sorted(set(text)); "
                "give any other with --tokenizer"
            )
        raise ModelError(
            f"the vocabulary does not explain your text: {finding}. {advice}. A wrong option of the "
            "architecture can look the same. If you are sure of the vocabulary, add --trust-vocabulary"
        )


def _scorer(sample: Sample, subject: Subject) -> Scorer:
    context = min(subject.context, subject.longest_input or subject.context)
    return Scorer(sample, subject.vocab_size, subject.work, context)
