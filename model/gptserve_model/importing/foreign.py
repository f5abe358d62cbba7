"""From a checkpoint that other code saved to a model. What is not proven on the way is named."""

import itertools
import logging
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from gptserve_model.errors import ModelError, describe
from gptserve_model.formats.torch_files import read_saved
from gptserve_model.importing.findings import Findings, FindingsCache
from gptserve_model.importing.inferring.assembly import (
    Answers,
    Questions,
    as_flags,
    assemble,
    predictor,
    questions,
    relevant,
)
from gptserve_model.importing.inferring.placements import Placements
from gptserve_model.importing.inferring.roles import Roles, no_place
from gptserve_model.importing.inferring.stored import NANOGPT_ANSWERS, is_nanogpt, stored_facts
from gptserve_model.importing.settings import ImportSettings, flag
from gptserve_model.importing.verifying.comparing import Reference
from gptserve_model.importing.verifying.evidence import Evidence, Subject
from gptserve_model.importing.verifying.losses import LONG_WINDOW_TOKENS
from gptserve_model.importing.verifying.matching import Placement, match
from gptserve_model.importing.vocabularies import choose_vocabulary
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.weights import check_weights, weight_shapes

PLACEHOLDERS = {"heads": "N", "activation": "NAME", "positions": "KIND", "context": "N"}  # nothing is usual
OFTEN_STALE = {"heads", "rotary_base"}  # even in a class that was built again to write a reference


class Claim(NamedTuple):
    """What the import says of a checkpoint: if all is proven, and if something is not."""

    plain: str
    qualified: str


def import_checkpoint(path: Path, settings: ImportSettings, record: bool = True) -> Model | ModuleModel:
    if settings.source and settings.reference:
        raise ModelError("give --source or --reference, not both")
    if settings.source:
        # It is imported late, so that other starts do not wait for it.
        from gptserve_model.importing.source.launch import import_by_source

        return import_by_source(path, settings, record)
    if settings.set or settings.python:
        raise ModelError(f"{'--set' if settings.set else '--python'} is for the code in --source")
    return _Import(path, settings).run()


class _Import:
    """One checkpoint with no code, on its way to a model by its tensors' names and a reference or flags."""

    def __init__(self, path: Path, settings: ImportSettings) -> None:
        self._path, self._settings = path, settings
        self._cache = FindingsCache(path, settings)
        self._saved = read_saved(path)
        self._stored = stored_facts(self._saved)
        self._assumed = NANOGPT_ANSWERS if is_nanogpt(self._saved) else {}
        self._tried: list[Roles] = []  # These are the placements so far, in the order that they always take.
        self._other_placements = self._placements()
        self._roles, self._questions = next(self._other_placements)
        self._context = settings.context or _shown_context(self._roles, self._stored)
        self._vocabulary = choose_vocabulary(path, self._saved, len(self._roles.embedding), settings)
        self._evidence = Evidence(settings, self._vocabulary.tokenizer)

    def run(self) -> Model:
        tokenizer = self._vocabulary.tokenizer
        inputs = repr((tokenizer and tokenizer.definition, self._vocabulary.is_stored, self._evidence.inputs))
        if findings := self._cache.get(inputs):
            for level, message in findings.messages:
                self._evidence.report(level, message)
        else:
            findings = self._investigate()
            self._cache.put(inputs, findings)
        while len(self._tried) <= findings.placement:
            next(self._other_placements)
        config, weights = assemble(self._tried[findings.placement], findings.answers, findings.context)
        return Model(self._path.stem, config, weights, tokenizer, self._vocabulary.defaults)

    def _investigate(self) -> Findings:
        """Settle what the tensors leave open, test it by loss, and say what stays unproven."""
        evidence, name = self._evidence, self._path.name
        try:
            if self._settings.reference:
                answers, context, claim = self._by_reference(self._settings.reference)
            else:
                answers, context, claim = self._by_flags()
            assemble(self._roles, answers, context)  # This refuses answers that make no valid model.
        except ValidationError as error:
            raise ModelError(describe(error)) from None
        evidence.test_vocabulary(self._subject(answers, context), self._vocabulary.is_stored)
        evidence.report(logging.INFO, f"It is {as_flags(relevant(answers))} --context {context}")
        evidence.conclude(name, *claim)
        placement = next(index for index, roles in enumerate(self._tried) if roles is self._roles)
        return Findings(placement, answers, context, evidence.messages)

    def _by_reference(self, path: Path) -> tuple[Answers, int, Claim]:
        reference, table = Reference.read(path, len(self._roles.embedding)), self._roles.positions
        if table is not None and len(table) > LONG_WINDOW_TOKENS:
            table = None  # Sinusoids are often made for 5,000 tokens, which is more than loss could rule out.
        context = self._context or (reference.length if table is None else len(table))
        self._check_length(max(context, reference.length))
        found = match(itertools.chain([(self._roles, self._questions)], self._other_placements), reference)
        self._roles = found.roles
        subject = self._subject(found.answers, context)
        if not self._context and table is None:
            self._evidence.unproven.append(
                f"a context of {context:,} (the reference's length; see --context)"
            )
        elif not self._context:
            self._test_table_as_context(subject)
        self._evidence.test_answers(self._roles, found.answers, subject, OFTEN_STALE, vouched=OFTEN_STALE)
        how = (
            f"over {self._extent(reference.length, context)}: logits differ by at most {found.difference:.1e}"
        )
        return (
            found.answers,
            context,
            Claim(f"matches the reference {how}", f"agrees with the reference {how}"),
        )

    def _by_flags(self) -> tuple[Answers, int, Claim]:
        roles, asked = self._roles, self._questions
        if learned := {name: value for name, value in roles.scalars.items() if not _is_round(float(value))}:
            raise ModelError(f"{no_place(learned)}. If its code does not use them, give --source")
        context = self._context or (None if roles.positions is None else len(roles.positions))
        self._check_length(context)
        stored = self._stored_and_used({name: candidates[0] for name, candidates in asked.items()})
        vouched = stored | self._settings.architecture.keys()
        known = vouched | self._assumed.keys()
        answers = _known_answers(roles, asked, known, context)
        assert context
        assemble(roles, answers, context)  # flags that do not fit together are refused before any is tested
        subject = self._subject(answers, context)
        unconfirmed = self._evidence.test_answers(roles, answers, subject, known, vouched)
        if unconfirmed:
            self._evidence.unproven.append(as_flags({name: answers[name] for name in unconfirmed}))
        if roles.scalars:
            self._evidence.unproven.append(f"that {', '.join(list(roles.scalars)[:4])} can be left out")
        if not self._context:
            self._test_table_as_context(subject)
        self._evidence.unproven.append("that its code does nothing else, which --source would check")
        return answers, context, Claim("was not compared with its class", "was not compared with its class")

    def _placements(self) -> Iterator[Placement]:
        """By the tensors' names; and then by their shapes, if there are logits to choose among those."""
        placements, settings = Placements(self._saved.tensors), self._settings
        failures = []
        for find in (
            (placements.by_names, placements.by_shapes) if settings.reference else (placements.by_names,)
        ):
            try:
                candidates = find()
            except ModelError as error:
                failures.append(ModelError(f"{error}. For any other model, give --source with its code"))
                continue
            for roles in candidates:
                try:
                    asked = _narrow(questions(roles), self._assumed | self._stored, settings.architecture)
                    _check_shapes(roles, asked)
                except ModelError as error:
                    failures.append(error)
                else:
                    self._tried.append(roles)
                    yield roles, asked
        if not self._tried:
            raise failures[0]

    def _stored_and_used(self, answers: Answers) -> set[str]:
        return {name for name, value in self._stored.items() if answers.get(name) == value}

    def _subject(self, answers: Answers, context: int) -> Subject:
        roles, last = self._roles, self._roles.layers[-1]
        matrices = [roles.embedding, *(part.weight for part in [*last.qkv, *last.mlp_in, last.mlp_out])]
        matrices += [] if roles.head is None else [roles.head]
        parameters = sum(tensor.numel() for tensor in self._saved.tensors.values())
        return Subject(
            partial(predictor, roles, answers), len(roles.embedding), context, parameters, matrices
        )

    def _test_table_as_context(self, subject: Subject) -> None:
        if finding := self._evidence.test_context(subject, "its table of sinusoids"):
            advice = "give the length that you trained with"
            self._evidence.report(logging.WARNING, f"Check --context: {finding}; {advice}.")
            self._evidence.unproven.append(f"a context of {subject.context:,} (its table of sinusoids)")

    def _check_length(self, tokens: int | None) -> None:
        table = self._roles.positions
        if table is not None and tokens and tokens > len(table):
            raise ModelError(f"it has positions for {len(table)} tokens, and more were asked for")

    def _extent(self, compared: int, context: int) -> str:
        """How much was compared, in words. The rest of the context is unproven."""
        if compared >= context:
            return f"{compared:,} tokens, its whole context"
        self._evidence.unproven.append(
            f"positions past {compared:,} in its context of {context:,}, where a window or rotary scaling "
            "could begin"
        )
        return f"{compared:,} tokens"


def _is_round(value: float) -> bool:
    """Whether a scalar looks written and not learned: a count, a root, its inverse, or a few digits."""
    if not math.isfinite(value) or value == round(value):
        return True
    roundings = [(value, float(f"{value:.1e}")), (value**2, round(value**2)), (value**-2, round(value**-2))]
    return any(math.isclose(exact, rounded, rel_tol=1e-6) for exact, rounded in roundings if exact < 1e5)


def _narrow(asked: Questions, stored: Answers, given: Answers) -> Questions:
    """A flag is the only candidate. A stored value is the first."""
    for name, value in given.items():
        if name not in asked:
            raise ModelError(f"{flag(name)} does not apply: the checkpoint's tensors already settle it")
        if name == "heads" and value not in asked[name]:
            raise ModelError(f"--heads {value} does not fit the tensors, which allow {sorted(asked[name])}")
    if stored.get("heads") not in asked["heads"]:
        stored = {name: value for name, value in stored.items() if name != "heads"}
    return {
        name: [given[name]] if name in given else list(dict.fromkeys([stored.get(name, values[0]), *values]))
        for name, values in asked.items()
    }


def _check_shapes(roles: Roles, asked: Questions) -> None:
    """Refuse misshapen or broken weights before any time is spent on them."""
    usual = {name: candidates[0] for name, candidates in asked.items()}
    try:
        answers = usual | ({"positions": "none"} if "positions" in usual else {})
        config, weights = assemble(roles, answers, context=1)
        check_weights(weight_shapes(config), weights)
    except (RuntimeError, IndexError) as error:
        raise ModelError(f"its layers do not all have the same shapes: {error}") from None


def _shown_context(roles: Roles, stored: Answers) -> int | None:
    """A table of sinusoids is often made far longer than the context, so it shows nothing."""
    table = roles.positions
    learned = len(table) if table is not None and not set(table[0].tolist()) <= {0.0, 1.0} else None
    return min(filter(None, [stored.get("context"), roles.mask_size, learned]), default=None)


def _known_answers(roles: Roles, asked: Questions, known: set[str], context: int | None) -> Answers:
    answers = {name: candidates[0] for name, candidates in asked.items()}
    unknown = [name for name in relevant(answers) if len(asked[name]) > 1 and name not in known | roles.shown]
    if not context:
        unknown.append("context")
    if not unknown:
        return answers
    line = " ".join(f"{flag(name)} {PLACEHOLDERS.get(name) or answers[name]}" for name in unknown)
    choices = [
        f"{flag(n)}: {', '.join(map(str, sorted(asked[n])))}"
        for n in unknown
        if n in PLACEHOLDERS and n in asked
    ]
    raise ModelError(
        "its weights do not show everything that changes its output. Give --source with the model's code, "
        "or --reference; or check these usual values against that code, and add them:\n  "
        + "\n    ".join([line, *choices])
    )
