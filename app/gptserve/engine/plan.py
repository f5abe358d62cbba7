"""What one step is to do. The scheduler makes a plan, a runner computes it, and the scheduler commits it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import Chunk, Runner, SampledToken, SampleSpec, fed_back
from gptserve.engine.errors import UnavailableError
from gptserve.engine.request import Request
from gptserve_model.errors import GptserveError


@dataclass(slots=True)
class PlanEntry:
    """One request's part in a step.

    The runner returns a token for each of `specs`, and then `run` more: first the `scored` prompt tokens,
    then the request's next token if it `samples_next`, and then one for each guess or token of the run.
    """

    request: Request
    position: int  # The step computes known tokens from this position on,
    count: int  # and this many of them.
    scored: int  # This many tokens of the prompt get their log-probability.
    samples_next: bool  # The entry reaches the last known token, so it samples a new one.
    specs: list[SampleSpec]
    setbacks: int  # The entry counts only for as long as the request has had this many.

    # If the step before is still under way, it samples `pending` tokens that the host has not seen. This
    # entry then computes the last of them, which has the index `fed_from` among that step's results.
    pending: int = 0
    fed_from: int = 0

    # A look-ahead may use up to `room` further positions, for either guesses or a run.
    room: int = 0
    guesses: Sequence[int] = ()
    run: int = 0

    # An embedding's entry has no specs. `Plan.embed` leaves here the hidden states of its `scored` tokens.
    hidden_states: NDArray[np.float32] | UnavailableError | None = None

    @classmethod
    def of(cls, request: Request, position: int, count: int) -> "PlanEntry":
        """The entry that computes these tokens, and samples wherever the request wants logits."""
        tokens, sampler, first = request.tokens, request.answer.sampler, request.first_logits_index
        end = request.window_start + position + count
        if request.embedding:
            return cls(request, position, count, max(0, end - first), False, [], request.setbacks)
        # The logits at one token score the token after it.
        specs = [sampler.scoring_spec(token) for token in tokens[first + 1 : end + 1]]
        scored, samples = len(specs), end == len(tokens)
        if samples:
            specs.append(sampler.spec())
        return cls(request, position, count, scored, samples, specs, request.setbacks)

    def following(self, last_result: int) -> "PlanEntry":
        """The entry that decodes on from this one, given the index of its last result, before it is known."""
        request, pending = self.request, 1 + self.run
        position, specs = self.position + self.count + self.run, [request.answer.sampler.spec(pending)]
        return PlanEntry(request, position, 1, 0, True, specs, self.setbacks, pending, last_result)

    @property
    def is_void(self) -> bool:
        """Whether its request has ended or was set back since it was planned."""
        return self.setbacks != self.request.setbacks

    @property
    def lookahead_limit(self) -> int:
        """The most tokens that it could use beyond the next. An answer's first token waits for no others."""
        answer = self.request.answer
        length = answer.length + self.pending
        return answer.limit - length - 1 if length and self.request.may_look_ahead else 0

    @property
    def decodes(self) -> bool:
        return self.count == 1 and self.samples_next

    @property
    def looks_ahead(self) -> bool:
        return bool(self.guesses or self.run)

    def chunk(self) -> Chunk:
        """The entry as plain data for the runner."""
        request = self.request
        if self.pending:
            tokens = [fed_back(self.fed_from)]
        else:
            start = request.window_start + self.position
            tokens = request.tokens[start : start + self.count]
            tokens += self.guesses
        return Chunk(tokens, self.position, request.blocks, self.specs, self.run, request.sliding_blocks)

    def new_tokens(self, sampled: list[SampledToken]) -> list[SampledToken]:
        """The part of the runner's result that continues the answer: all up to the first wrong guess."""
        new = sampled[self.scored :]
        for index, guess in enumerate(self.guesses):
            if guess != new[index].token:
                return new[: index + 1]
        return new


class Lookahead(Protocol):
    """A way to get more than one token of an answer out of a step.

    In each step, the scheduler offers the plan's entries to each kind in turn, and the first that takes them
    has the whole step. A look-ahead changes only those entries: never a request, nor the scheduler.
    """

    def needs_tokens(self, running: Sequence[Request]) -> bool:
        """Whether the next step had better wait for the tokens of the one under way, to guess from them."""

    def wanted_room(self, entries: Sequence[PlanEntry], running: int) -> list[int] | None:
        """How many further positions it could use for each entry, or None to leave this step to others.

        `running` counts the requests in the batch, of which some may have no entry. The scheduler keeps the
        room within each answer's limit and the KV cache. The look-ahead must keep the step's specs within
        `Capacity.samples`, and must not guess for a request that is cropped or has tokens `pending`.
        """

    def propose(self, entries: Sequence[PlanEntry], should_stop: Callable[[], bool]) -> bool:
        """Add guesses or runs within the `room` that each entry was given. False leaves the step to others.

        Each guess needs a spec too, at the end of the entry's `specs`, as `GuessChain.push` makes it. Slow
        work should end once `should_stop()` says that the engine has something else to attend to.
        """

    def observe(self, sampled: Sequence[list[SampledToken]], seconds: float) -> None:
        """Learn from the step that it took: each entry's result, and how long the runner needed."""


@dataclass(frozen=True, slots=True)
class Plan:
    """The entries of one step, and the look-ahead that took part in it, if any did."""

    entries: list[PlanEntry]
    lookahead: Lookahead | None = None

    def chunks(self) -> list[Chunk]:
        """Those of the entries that generate."""
        return [entry.chunk() for entry in self.entries if not entry.request.embedding]

    def embed(self, runner: Runner) -> None:
        """Compute the entries of embeddings, in a pass of their own that leaves out the head."""
        entries = [entry for entry in self.entries if entry.request.embedding]
        ends = accumulate(entry.count for entry in entries)
        rows = [
            row for entry, end in zip(entries, ends, strict=True) for row in range(end - entry.scored, end)
        ]
        try:
            states = runner.hidden_states([entry.chunk() for entry in entries], rows)
        except GptserveError as error:  # There may be no room for the buffers that the first pass makes.
            for entry in entries:
                entry.hidden_states = UnavailableError(str(error))
            return
        for entry in entries:
            entry.hidden_states, states = states[: entry.scored], states[entry.scored :]

    def following(self) -> list[PlanEntry]:
        """An entry for each request that will go on decoding after this step, unless it samples an end."""
        entries, results = [], 0
        for entry in self.entries:
            results += len(entry.specs) + entry.run
            answer = entry.request.answer
            if entry.samples_next and answer.length + 1 + entry.run < answer.limit and not entry.is_void:
                entries.append(entry.following(results - 1))
        return entries

    def split(self, sampled: list[SampledToken]) -> list[list[SampledToken]]:
        """The runner's result, entry by entry."""
        parts, end = [], 0
        for entry in self.entries:
            start, end = end, end + len(entry.specs) + entry.run
            parts.append(sampled[start:end])
        return parts
