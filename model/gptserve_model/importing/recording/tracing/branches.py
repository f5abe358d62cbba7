"""Refuses a module whose Python code would compute something else if it saw other tokens.

A trace follows one path. Comparing logits finds another only if a sample takes it, and no sample can hold
every id or pair of ids. So where Python has asked about the ids, it is given another answer, and the forward
pass is run again. It must then make the same calls, as it does after a warning, or fail an assertion.
"""

import dis
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gptserve_model.errors import RecordingError
from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.evaluation import NOT_COMPUTABLE, can_be_made_up, evaluate
from gptserve_model.importing.recording.tracing.tape import Tape
from gptserve_model.importing.recording.tracing.values import Site, Source, Value, is_authors, reachable
from gptserve_model.language_module import LanguageModule

DEPENDS_ON_IDS = "what the model does next depends on which tokens it is given"
MAX_RETRIES = 64  # Each is a forward pass on the tape. An assertion takes one, and a count three.
# These lie on both sides of any threshold on an activation. The last one puts things back as they were.
STAND_INS = (-1e30, 0.0, 1e30, math.nan)
NEGLIGIBLE_WEIGHT = 1e-7  # An expert with less weight than this changes a sum by less than its rounding.

Answers = dict[Site, int]  # At each of these sites, Python gets the other answer with this index.


class QuestionedTape(Tape):
    """Notes each question about the ids whose other answers the example tokens leave untried."""

    def __init__(self, lm: LanguageModule) -> None:
        super().__init__(lm.module, lm.context)
        self.questions: dict[Site, int] = {}  # Each has its number of other answers.
        self._other_numbers = (1, lm.context, lm.vocab_size - 1)
        self._answers: Answers = {}

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = super().run(function, *args, **kwargs)
        asked = [self.value(x) for x in args if isinstance(x, Tensor)]
        if not any(_is_untried(value.source) for value in asked):
            return result
        others: list[Any]
        if isinstance(result, bool):
            others = [not result]
        elif isinstance(result, int | float) and not _is_an_id(asked[0]):
            others = [type(result)(number) for number in self._other_numbers]
        elif function is torch.ops.aten.nonzero.default:
            others = [super().run(_nonzero_with_one_flipped, args[0])]
        else:
            raise self.site.refusal(DEPENDS_ON_IDS)
        self.questions[self.site] = len(others)
        return others[self._answers[self.site] % len(others)] if self.site in self._answers else result

    @contextmanager
    def answering(self, answers: Answers) -> Iterator[None]:
        """Begin another pass, in which the module's own tensors hold what they held before the first."""
        for cell in self._real.values():
            cell.source = cell.first
        self._answers, self.questions = answers, {}
        try:
            yield
        finally:
            self._answers = {}


def check_branches(tape: QuestionedTape, logits: Value, forward: Callable[[], Value]) -> None:
    """Equal calls are one source, so a pass that computes the same gives the very same `logits`."""
    pending = deque(_further_answers(tape, {}, set()))
    known = set(tape.questions)
    _check_stand_ins(tape, logits, forward)
    for retries in range(MAX_RETRIES + 1):
        _refuse_lists_of_ids(tape)
        if not pending:
            return
        answers = pending.popleft()
        with tape.answering(answers):
            if retries == MAX_RETRIES or not _same_or_rejected(logits, forward):
                raise list(answers)[-1].refusal(DEPENDS_ON_IDS)
        pending += _further_answers(tape, answers, known)


def _check_stand_ins(tape: QuestionedTape, logits: Value, forward: Callable[[], Value]) -> None:
    """`float` and `math` make a plain NaN of an unknown number, and every test of that is false."""
    by_site: dict[Site, list[Source]] = {}
    for source in tape.sources:
        if source.listed_at is not None and not source.computable:
            by_site.setdefault(source.listed_at, []).append(source)
    for (site, sources), number in product(by_site.items(), STAND_INS):
        for source in sources:
            source.stand_in = number
        with tape.answering({}):
            # A perplexity that is only logged may overflow, and a root may be of a negative number.
            if not _same_or_rejected(logits, forward, ArithmeticError, ValueError):
                raise site.refusal(NOT_COMPUTABLE)


def _further_answers(tape: QuestionedTape, given: Answers, known: set[Site]) -> Iterator[Answers]:
    """One more answer changed, for each question that is reached only through the answers given."""
    for site, count in tape.questions.items():
        if site not in known and site not in given:
            yield from (given | {site: index} for index in range(count))


def _same_or_rejected(logits: Value, forward: Callable[[], Value], *harmless: type[Exception]) -> bool:
    try:
        return forward() == logits
    except RecordingError:
        return False
    except Exception as error:
        return isinstance(error, harmless) or _is_deliberate(error)


def _is_deliberate(error: Exception) -> bool:
    """Whether the author rejects such tokens. Any other error may come from an answer that was made up."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, AssertionError) or (raised and is_authors(last.tb_frame))


def _refuse_lists_of_ids(tape: Tape) -> None:
    """Python can look for anything in a list or an array, so no other answer would be enough."""
    for source in tape.sources:
        if source.listed_at is not None and _is_untried(source):
            raise source.listed_at.refusal(DEPENDS_ON_IDS)


def _is_untried(start: Source) -> bool:
    """Whether a value follows from the tokens in a way of which the example may show only one side.

    That is not so of a mask that holds for some of its tokens, or of a hash that sends them to every expert.
    """
    for source in reachable([start], _is_followed):
        is_mask = source.dtype == torch.bool and source.size > 1
        if _is_threshold(source) or (is_mask and _reaches_ids(source) and not _shows_every_class(source)):
            return True
    return _reaches_ids(start, lambda source: not _shows_every_class(source))


def _is_followed(source: Source) -> bool:
    return source.from_tokens and source.computable and not can_be_made_up(source)


def _reaches_ids(start: Source, through: Callable[[Source], bool] = lambda _: True) -> bool:
    found = reachable([start], lambda source: _is_followed(source) and through(source))
    return any(source.from_tokens and source.function is None for source in found)


def _is_threshold(source: Source) -> bool:
    """Whether it compares the made-up weight of an expert with anything but zero."""
    if source.operation not in ("lt", "le", "gt", "ge") or not _is_followed(source):
        return False
    is_zero = isinstance(bound := source.args[1], int | float) and abs(bound) <= NEGLIGIBLE_WEIGHT
    made_up = reachable([source], _is_followed)
    return not is_zero and any(x.function is primitives.choose and x.dtype.is_floating_point for x in made_up)


def _shows_every_class(source: Source) -> bool:
    """Whether its elements are 0, 1 and so on up to some number, with none left out."""
    if source.dtype.is_floating_point or not source.computable:
        return False
    with _disable_current_modes():
        seen = evaluate(Value.whole(source)).long().unique()
        return len(seen) > 1 and torch.equal(seen, torch.arange(len(seen)))


def _is_an_id(value: Value) -> bool:
    moved = reachable([value.source], lambda source: source.function in primitives.MOVES)
    return any(source.from_tokens and source.function is None for source in moved)


def _nonzero_with_one_flipped(flags: Tensor) -> Tensor:
    flipped = flags.ne(0).flatten()
    flipped[len(flipped) // 2] ^= True
    return flipped.view(flags.shape).nonzero()
