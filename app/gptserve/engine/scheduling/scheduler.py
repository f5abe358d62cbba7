"""Continuous batching with chunked prefill: plans each step, and commits its result.

There is one rule. A request has tokens that are known and tokens that are computed, and each step spends one
budget of tokens on the difference. For a request that decodes it is 1, and for a prompt it is larger. A hit
in the prefix cache makes it smaller. Preemption and cropping make it the whole window again.
"""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice

from gptserve.backends.interface import NO_TOKEN, Capacity, SampledToken
from gptserve.engine.decoding.output_processor import OutputProcessor
from gptserve.engine.errors import UnavailableError
from gptserve.engine.plan import Lookahead, Plan, PlanEntry
from gptserve.engine.request import Request
from gptserve.engine.results import Delta, Output, is_last
from gptserve.engine.scheduling.kv_cache_manager import KvCacheManager
from gptserve.engine.scheduling.sliding_window_manager import SlidingWindowManager
from gptserve.engine.scheduling.slow_grammars import SlowGrammars

# These were set by hand.
MAX_QUEUE_SCAN = 512  # It covers a server's default queue, while the Python API's queue has no bound.
MAX_PAUSE_SECONDS = 0.05  # Streams wait this long for a step with prefill in it, which still reads as smooth.
MIN_PREFILL_PER_DECODE = 3  # However slow decoding is, prompts get this many tokens for each decoded one.
# A model whose decoding is slow may pause for this many of its own steps, since a prefill that is cut much
# finer than that spends its time reading the weights again.
MAX_PAUSE_STEPS = 3
FINISHING_TOKENS = 256  # A prompt with no more than this left may be finished out of turn.


class Scheduler:
    """Owns the queue, the batch and the state of their requests. It has no loop, clock or model.

    `plan` admits, preempts and reserves blocks, but advances no request: only `commit` does.
    """

    def __init__(self, capacity: Capacity, lookaheads: Sequence[Lookahead] = (), threads: int = 1) -> None:
        """`threads` may share the work on grammars' masks."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # The oldest comes first.
        self.kv_cache = (
            SlidingWindowManager(capacity, capacity.sliding) if capacity.sliding else KvCacheManager(capacity)
        )
        self.preemptions = self.tokens_guessed = self.guesses_accepted = 0
        self._capacity, self._lookaheads = capacity, lookaheads
        self._output_processor = OutputProcessor(threads)
        self._slow_grammars = SlowGrammars(threads)
        # These two are learned from the steps that prefill, and from those that only decode.
        self._prefill_tokens_per_second, self._decode_seconds = capacity.step_tokens / MAX_PAUSE_SECONDS, 0.0
        self._step = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Take a request out and free its blocks. If it is added again, its answer goes on unchanged."""
        (self.running if request in self.running else self.waiting).remove(request)
        self.kv_cache.release(request)
        request.setbacks += 1

    def plan(self, now: float = 0.0, should_stop: Callable[[], bool] = lambda: False) -> Plan:
        """What the next step computes. It has entries if there is work. Look-aheads ask `should_stop`."""
        self._step += 1
        self.kv_cache.begin_step(self.running)
        self._grow_running()
        if self.waiting:
            self._admit_waiting()
        entries = self._plan_known_tokens([], self._slow_grammars.sitting_out(self.running, now), set())
        return self._with_lookahead(entries, should_stop)

    def plan_after(self, launched: Plan) -> Plan | None:
        """The step to queue behind one that is not yet committed, or None if that must be committed first.

        It presumes that no answer ends early. For one that does, the entry is void, and its blocks can go to
        others at once, because the device runs steps in order.
        """
        under_way = {entry.request: entry for entry in launched.entries if not entry.is_void}
        if self._needs_tokens(under_way.values()):
            return None
        self._step += 1
        self.kv_cache.begin_step(self.running, under_way)
        self._grow_running()
        following = launched.following()
        for entry in following:
            if self.kv_cache.reserve_ahead(entry.request, entry.pending) < entry.pending:
                return None  # It needs a preemption, or is about to be cropped.
        if self.waiting:
            self._admit_waiting()
            following = [entry for entry in following if not entry.is_void]

        being_written = {
            request.blocks[index]
            for request, entry in under_way.items()
            if not (entry.pending or entry.is_void)
            for index in self.kv_cache.published_blocks_in(request, entry.position, entry.count)
        }
        entries = self._plan_known_tokens(following, under_way, being_written)
        # Blocks that the step under way has borrowed may be missing.
        if not all(self.kv_cache.fit(e.request, e.position, 1) for e in entries[len(following) :]):
            return None
        # A prompt's next chunk cannot be planned yet, and should not wait behind a step that only decodes.
        mid_prompt = not all(entry.samples_next for entry in under_way.values())
        if not entries or (mid_prompt and all(entry.decodes for entry in entries)):
            return None
        return self._with_lookahead(entries, lambda: False)

    def commit(self, plan: Plan, sampled: list[SampledToken], seconds: float) -> list[tuple[Request, Output]]:
        """Advance each request by what the runner, in `seconds`, has sampled. Returns the new outputs.

        A request whose output is its last has left the scheduler.
        """
        results = plan.split(sampled)
        if plan.lookahead:
            plan.lookahead.observe(results, seconds)
        self._learn_speed(plan, seconds)

        entries, jobs = [], []
        outputs: list[tuple[Request, Output]] = []
        for entry, result in zip(plan.entries, results, strict=True):
            if entry.is_void:
                continue
            if entry.hidden_states is not None:
                outputs += self._commit_embedding(entry)
                continue
            if entry.looks_ahead and NO_TOKEN in [one.token for one in result]:
                # The logits that are not finite may be past the answer's end, or may come from a wrong guess
                # whose NaN reached the chunk's other rows. So the same tokens are planned with no look-ahead.
                entry.request.may_look_ahead = False
                entry.request.setbacks += 1
                self.tokens_guessed += len(entry.guesses)
                continue
            new_tokens = entry.new_tokens(result)
            if entry.guesses:
                self.tokens_guessed += len(entry.guesses)
                self.guesses_accepted += len(new_tokens) - 1
            entries.append(entry)
            jobs.append((entry.request.answer, result[: entry.scored], new_tokens, entry.run > 0))

        for entry, output in zip(entries, self._output_processor.process(jobs), strict=True):
            if output is None:
                self._advance(entry, [])
                continue
            if isinstance(output, Delta):
                self._advance(entry, output.token_ids)
                sampler = entry.request.answer.sampler
                if sampler.switched_at == sampler.index:  # A step that is under way has no mask for it.
                    entry.request.setbacks += 1
            if is_last(output):
                self.remove(entry.request)
            outputs.append((entry.request, output))
        return outputs

    def close(self) -> None:
        self._output_processor.close()

    def _needs_tokens(self, under_way: Iterable[PlanEntry]) -> bool:
        """Whether what some request does next depends on which tokens are being sampled for it."""
        return (
            any(entry.guesses or entry.request.is_cropped for entry in under_way)
            # One that is not under way counts too, because only `plan` lets a slow grammar sit out.
            or any(request.answer.sampler.is_stateful for request in self.running)
            or any(lookahead.needs_tokens(self.running) for lookahead in self._lookaheads)
        )

    def _with_lookahead(self, entries: list[PlanEntry], should_stop: Callable[[], bool]) -> Plan:
        for lookahead in self._lookaheads if entries else ():
            wanted = lookahead.wanted_room(entries, len(self.running))
            if wanted is not None:
                self._grant_room(entries, wanted)
                if lookahead.propose(entries, should_stop):
                    return Plan(entries, lookahead)
        return Plan(entries)

    def _commit_embedding(self, entry: PlanEntry) -> list[tuple[Request, Output]]:
        request, states = entry.request, entry.hidden_states
        assert request.embedding and states is not None
        output: Output | None
        if isinstance(states, UnavailableError):
            output = states
        else:
            self._advance(entry, [])
            output = request.embedding.pool(states)
        if output is None:
            return []
        self.remove(request)
        return [(request, output)]

    def _advance(self, entry: PlanEntry, new_tokens: list[int]) -> None:
        request = entry.request
        if entry.position < request.blocks_published * self._capacity.block_size:
            self.kv_cache.mark_filled(request, entry.position, entry.count)
        if not new_tokens:
            request.first_logits_index += entry.scored
            request.tokens_computed = entry.position + entry.count
            return
        request.tokens += new_tokens
        request.first_logits_index = len(request.tokens) - 1
        request.window_start = max(0, len(request.tokens) - request.context)
        # Right guesses and runs have computed all but the last new token. Cropping shifts every position.
        request.tokens_computed = 0 if request.window_start else len(request.tokens) - 1

    def _grow_running(self) -> None:
        """Make room for each new token, preempting the youngest requests. The oldest always fits alone."""
        for request in self.running:  # Preemption shortens the list from its end, which ends the loop sooner.
            while not self.kv_cache.grow(request):
                youngest = self.running[-1]
                self._preempt(youngest)
                if youngest is request:
                    return

    def _admit_waiting(self) -> None:
        """Admit in order of arrival, except that no group keeps more than its share of the batch."""
        places = Counter(request.group for request in self.running)
        while self.waiting:
            request = self.waiting[0]
            if places[request.group]:
                request = min(islice(self.waiting, MAX_QUEUE_SCAN), key=lambda one: places[one.group])
            lacking = self.kv_cache.blocks_lacking(request)
            if lacking <= 0 and len(self.running) < self._capacity.sequences:
                self._admit(request)
                places[request.group] += 1
                continue

            ((largest_group, _),) = places.most_common(1)
            members = [one for one in self.running if one.group is largest_group]
            surplus = members[places[request.group] + 1 :]
            if not surplus or lacking > sum(self.kv_cache.pool.count_unshared(one.blocks) for one in surplus):
                # It goes to the front of the queue, so that the room which comes free is kept for it.
                self.waiting.remove(request)
                self.waiting.appendleft(request)
                return
            self._preempt(surplus[-1])
            places[largest_group] -= 1

    def _admit(self, request: Request) -> None:
        self.waiting.remove(request)
        self.running.append(request)
        cached_tokens = self.kv_cache.admit(request)
        if request.answer.cached_tokens is None:  # After a preemption, it would count hits on its own blocks.
            request.answer.cached_tokens = cached_tokens
        request.prefill_turn = self._step
        request.group.prefill_turn = max(request.group.prefill_turn, self._step)

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _plan_known_tokens(
        self, following: list[PlanEntry], sitting_out: Container[Request], being_written: set[int]
    ) -> list[PlanEntry]:
        """Decoding comes first, so that streams flow. Prefill gets what is left of the budget."""
        entries = following.copy()
        prefilling = []
        for request in self.running:
            if request in sitting_out:
                continue
            if request.tokens_uncomputed == 1 and len(entries) < self._capacity.step_tokens:
                request.prefill_turn = self._step + 1
                entries.append(PlanEntry.of(request, request.tokens_computed, 1))
            else:
                prefilling.append(request)
        if not prefilling:
            return entries
        decoding = len(entries)
        budget = self._capacity.step_tokens - decoding
        if decoding:
            least = max(self._capacity.block_size, MIN_PREFILL_PER_DECODE * decoding)
            pause = max(MAX_PAUSE_SECONDS, MAX_PAUSE_STEPS * self._decode_seconds)
            budget = min(budget, max(least, round(pause * self._prefill_tokens_per_second) - decoding))
        return entries + self._plan_prefill(prefilling, budget, being_written)

    def _plan_prefill(self, requests: list[Request], budget: int, being_written: set[int]) -> list[PlanEntry]:
        """Cut prompts and cropped windows into chunks. Groups take turns, and so do a group's requests."""
        entries: list[PlanEntry] = []
        # Each running request may sample one token. Scoring gets the rest of the runner's rows of logits.
        spare_samples = self._capacity.samples - len(self.running)
        for request in _in_prefill_order(requests):
            if budget == 0:
                break
            span = self.kv_cache.span_to_prefill(request, being_written)
            if not span:
                continue
            without_logits = request.first_logits_index - request.window_start - span.start
            if request.embedding:
                without_logits = len(span) - 1  # It takes none of the spare rows.
            count = min(len(span), budget, without_logits + 1 + spare_samples)
            count = self.kv_cache.fit(request, span.start, count)
            spare_samples -= max(0, count - without_logits - 1)
            budget -= count
            for index in self.kv_cache.published_blocks_in(request, span.start, count):
                being_written.add(request.blocks[index])
            # A request that only got what another left of the budget keeps its turn. Any other goes to the
            # back of the line, behind the next step's arrivals.
            had_its_turn = not entries or count > without_logits
            if had_its_turn:
                request.prefill_turn = request.group.prefill_turn = self._step + 2
            entries.append(PlanEntry.of(request, span.start, count))
        return entries

    def _grant_room(self, entries: list[PlanEntry], wanted: list[int]) -> None:
        for entry, tokens in zip(entries, wanted, strict=True):
            tokens = min(tokens, entry.lookahead_limit)
            if tokens and not entry.request.is_cropped:  # A cropped window moves within its own blocks.
                tokens = self.kv_cache.reserve_ahead(entry.request, entry.pending + tokens) - entry.pending
            entry.room = tokens

    def _learn_speed(self, plan: Plan, seconds: float) -> None:
        """A step with less than a block of prefill says little about how fast prefill is."""
        tokens = sum([entry.count for entry in plan.entries])
        if tokens - len(plan.entries) >= self._capacity.block_size - 1 and seconds > 0:
            self._prefill_tokens_per_second = tokens / seconds
        elif tokens == len(plan.entries) and not any(entry.run for entry in plan.entries):
            # A step that was held up must not lengthen the next pause, so the estimate rises only slowly.
            self._decode_seconds = min(seconds, 0.001 + 1.5 * self._decode_seconds)


def _in_prefill_order(requests: list[Request]) -> list[Request]:
    """By turns, except that a prompt which is nearly through goes before one that has more left.

    If short prompts that arrive together all took turns, each would wait for nearly all the others.
    """
    line = sorted(requests, key=lambda one: (one.group.prefill_turn, one.prefill_turn))
    most = min(FINISHING_TOKENS, line[0].tokens_uncomputed)
    return sorted(line, key=lambda one: not (one.tokens_computed and one.tokens_uncomputed <= most))
