"""Tests an import by loss, and keeps the list of what nothing has proven."""

import logging
from collections.abc import Collection

from gptserve_model.errors import ModelError
from gptserve_model.importing.inferring.assembly import Answers, as_flags, predictor, relevant
from gptserve_model.importing.inferring.roles import Roles
from gptserve_model.importing.settings import ImportSettings, flag
from gptserve_model.importing.verifying.losses import WINDOW_TOKENS, Sample, Scorer
from gptserve_model.importing.verifying.plausibility import failing_length, judge_answers
from gptserve_model.importing.verifying.samples import english_sample, own_sample
from gptserve_model.importing.verifying.vocabulary_fit import looks_trained, measure_fit
from gptserve_model.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DECIDING_TOKENS = 512  # with less of the user's text, the English sample tells values apart better
LEAST_COVERAGE = 0.5  # a vocabulary of words may lack a fifth of a text, and is still the right one


class Evidence:
    """The texts that an import can be tested on, and what those tests leave unproven."""

    def __init__(self, settings: ImportSettings, tokenizer: Tokenizer | None, parameters: int) -> None:
        self.unproven: list[str] = []
        self.messages: list[tuple[int, str]] = []  # These are the level and text of what the tests logged.
        self._settings, self._parameters = settings, parameters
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

    def report(self, level: int, message: str) -> None:
        """Log a result, and keep it for the starts that skip the tests."""
        self.messages.append((level, message))
        log.log(level, "%s", message)

    def test_answers(
        self, roles: Roles, answers: Answers, context: int, names: Collection[str], vouched: Collection[str]
    ) -> list[str]:
        """Refuses an answer that loss rules out, unless it is `vouched` for. Gives the unconfirmed."""
        names = [name for name in relevant(answers) if name in names]
        if not self.sample:
            return names
        verdicts = judge_answers(roles, answers, names, self._scorer(self.sample, roles, context))
        refuted = [n for n, v in verdicts.items() if answers[n] not in v.contenders and not v.is_contested]
        if refuted:  # one wrong value makes others look wrong too, so only the likeliest is blamed
            name = min(refuted, key=lambda name: min(verdicts[name].losses.values()))
            used = as_flags({name: answers[name]})
            finding = f"the loss on {self.sample.name} speaks against {used} ({verdicts[name].table})"
            if name in vouched:
                self.report(logging.WARNING, f"Check {flag(name)}: {finding}.")
            elif self._settings.source:
                raise ModelError(
                    f"{finding}, which is what your class does. Give the code and the constants that you "
                    f"trained with; or, if these are they, confirm it with {used}"
                )
            else:
                raise ModelError(
                    f"{finding}, which is what nanoGPT does. Give --source with the model.py that you "
                    f"trained with, or {flag(name)} with the right value"
                )
        return [name for name, verdict in verdicts.items() if verdict.contenders != [answers[name]]]

    def test_context(self, roles: Roles, answers: Answers, context: int, origin: str, ask: bool) -> None:
        """Loss can show that a context is longer than training's, but never that it is the same."""
        length = self.sample and failing_length(roles, answers, self._scorer(self.sample, roles, context))
        if self.sample and length:
            finding = (
                f"its context would be {context:,} ({origin}), but the loss on {self.sample.name} rises "
                f"within {length:,} tokens; give the length that you trained with as --context"
            )
            if ask:
                raise ModelError(finding)
            self.report(logging.WARNING, f"Check --context: {finding}.")
        self.unproven.append(f"a context of {context:,} ({origin})")

    def test_vocabulary(self, roles: Roles, answers: Answers, context: int, is_stored: bool) -> None:
        """Shows the loss, and refuses a vocabulary that does not explain the user's own text."""
        sample = self._own or self.sample
        if not sample:
            if self._has_tokenizer and not is_stored:
                self.unproven.append("the vocabulary (there is no --text to try it on)")
            return
        predict = predictor(roles, answers, min(context, WINDOW_TOKENS))
        fit = measure_fit(predict, self._scorer(sample, roles, context), roles)
        loss = f"loss on {sample.name} is {fit.loss:.2f} nats a token"
        self.report(logging.INFO, f"The {loss}; counting its tokens would give {fit.unigram_loss:.2f}.")
        if fit.objection and sample.own:
            self._refuse_vocabulary(f"the {loss}, and {fit.objection}")
        elif (fit.objection or not fit.explained) and not is_stored:
            if not looks_trained(roles):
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

    def _scorer(self, sample: Sample, roles: Roles, context: int) -> Scorer:
        return Scorer(sample, len(roles.embedding), self._parameters, context)
