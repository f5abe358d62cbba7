"""The engine's thread: takes in requests, steps the batch, and delivers each token."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Literal

from gptserve.backends.interface import Runner, split
from gptserve.engine.admission import Admission
from gptserve.engine.decoding.output_processor import Acceptor
from gptserve.engine.errors import InvalidRequestError, QueueFullError, UnavailableError
from gptserve.engine.lookahead.runs import add_runs
from gptserve.engine.lookahead.speculation import Speculator
from gptserve.engine.options import GenerationOptions
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve.engine.scheduling.scheduler import Client, Scheduler
from gptserve.engine.snapshot import Statistics
from gptserve.engine.time_slicer import Turns
from gptserve_model.chat.prompts import ChatPrompts
from gptserve_model.model import ModelInfo

log = logging.getLogger(__name__)
STALL_SECONDS = 60.0  # No healthy step takes this long, unless the whole process is paused.
PAUSE_SECONDS = 0.05  # that a step may take when it has prompts to read and streams that wait

Status = Literal["ok", "stalled", "stopped", "failed"]


class Engine:
    """The public methods may be called from any thread."""

    def __init__(
        self,
        model: ModelInfo,
        runner: Runner,
        max_queue: int | None = None,
        turns: Turns | None = None,
        speculation: bool = True,
        threads: int = 1,
    ) -> None:
        self.model, self.runner = model, runner
        self.scheduler: Scheduler[Request] = Scheduler(runner.capacity)
        self.statistics = Statistics()
        self.chat = ChatPrompts(model)
        self.on_failure: Callable[[], None] = lambda: None
        self._admission, self._acceptor = Admission(model, runner.capacity), Acceptor(threads)
        self._max_queue, self._turns = max_queue, turns or Turns()
        self._inbox: SimpleQueue[tuple[Callable[[Request], None], Request] | None] = SimpleQueue()
        self.speculator = None
        if speculation and runner.backend != "reference":  # there, guesses would change an answer's last bits
            inbox = self._inbox
            self.speculator = Speculator(runner, self.scheduler, hurry=lambda: not inbox.empty())
        self._lock = threading.Lock()  # over the next two
        self._unfinished: set[Request] = set()
        self._ended: Literal["stopped", "failed"] | None = None
        self._suspended: set[Request] = set()  # unfinished, but out of the scheduler
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="gptserve-engine", daemon=True)
        self._thread.start()

    def prepare(self, prompt: Any, options: GenerationOptions) -> Request:
        """A checked request, not yet started. Takes time in proportion to the prompt."""
        return self.prepare_choices(prompt, options, 1)[0]

    def prepare_choices(
        self, prompt: Any, options: GenerationOptions, count: int, score: bool = False
    ) -> list[Request]:
        """Requests for `count` different answers. With `score`, each also scores the prompt."""
        self._refuse_after_fork()
        return self._admission.prepare(prompt, options, count, score)

    def submit(self, *requests: Request) -> None:
        """Start one client's requests, all or none. Their output arrives in their mailboxes."""
        self._refuse_after_fork()
        now, client = time.perf_counter(), Client()
        with self._lock:
            self.check_room(len(requests))
            for request in requests:
                if answer := request.empty_answer():
                    request.mailbox.put(answer)
                    continue
                request.last_output, request.client = now, client
                self._unfinished.add(request)
                self._inbox.put((self.scheduler.waiting.append, request))

    def check_room(self, count: int) -> None:
        """Raise what submitting this many requests now would raise."""
        if self._ended:
            raise self._ending()
        if self._max_queue is None:
            return
        if count > (places := self.runner.capacity.sequences + self._max_queue):
            raise InvalidRequestError(
                "n", f"this server's --max-batch and --max-queue hold {places} answers in all"
            )
        if len(self._unfinished) + count > places:
            raise QueueFullError(f"the batch and the queue of {self._max_queue} are full; try again")

    def follow(self, request: Request, streaming: bool) -> Iterator[Delta]:
        """Block for a submitted request's deltas. Unless `streaming`, the only one is the whole answer."""
        arrived = threading.Event()
        request.mailbox.listen(lambda _: arrived.set(), streaming)
        try:
            while not isinstance(delta := request.mailbox.take(), Completion):
                if delta:
                    yield delta
                self._refuse_after_fork()
                arrived.wait()
                arrived.clear()
            yield delta
        finally:
            self.cancel(request)

    def cancel(self, request: Request) -> None:
        """Stop work on a request by the next step. Harmless if it has ended or never began."""
        if request in self._unfinished:
            self._inbox.put((self._retire, request))

    def suspend(self, request: Request) -> None:
        """Stop work on a request and free its memory, but keep its place in its answer for `resume`."""
        if request in self._unfinished:
            self._inbox.put((self._suspend, request))

    def resume(self, request: Request) -> None:
        """Go on with a suspended request. As after a preemption, its answer does not change."""
        self._inbox.put((self._resume, request))

    def stop(self) -> None:
        """Fail the unfinished requests after the current step, and end the threads."""
        self._inbox.put(None)

    def close(self) -> None:
        """`stop`, and wait for it."""
        self.stop()
        if threading.current_thread() is not self._thread and self._ended != "failed":
            self._thread.join(STALL_SECONDS)

    def fail_if_stalled(self) -> None:
        """A hung step cannot be interrupted, so give up on the engine and tell everyone who waits."""
        if self.status == "stalled":
            log.error("The engine failed: one step has taken over %g s.", STALL_SECONDS)
            self._end("failed")

    @property
    def status(self) -> Status:
        """A hang shows only to a caller who asks regularly, because that tells it from a pause."""
        return self._ended or ("stalled" if self._turns.held_seconds() > STALL_SECONDS else "ok")

    @property
    def waiting(self) -> int:
        return max(0, len(self._unfinished) - len(self._suspended) - len(self.scheduler.running))

    def _run(self) -> None:
        try:
            while not self._ended and self._read_inbox():
                self._turns.take(self)
                started = time.monotonic()
                try:
                    self._step()
                finally:
                    self._turns.give_back(self, time.monotonic() - started)
        except BaseException:  # A panic in a library that is written in Rust is no Exception.
            log.exception("The engine failed.")
            self._end("failed")
        self._turns.leave(self)
        self._end("stopped")
        self._acceptor.close()
        self.runner.close()

    def _end(self, how: Literal["stopped", "failed"]) -> None:
        """Fail every unfinished request. Only the first call counts."""
        with self._lock:
            if self._ended:
                return
            self._ended = how
            unfinished, self._unfinished = self._unfinished, set()
        for request in unfinished:
            request.mailbox.put(self._ending())
        if how == "failed":
            self.on_failure()

    def _read_inbox(self) -> bool:
        """Apply arrivals and cancellations, sleeping while there is no work. False means stop."""
        while True:
            if idle := not (self.scheduler.running or self.scheduler.waiting):
                self._turns.leave(self)
            try:
                message = self._inbox.get(block=idle)
            except Empty:
                return True
            if message is None:
                return False
            action, request = message
            action(request)

    def _step(self) -> None:
        started = time.perf_counter()
        plan = self._acceptor.ration(self.scheduler.schedule(), started)
        requests = [request for request, _ in plan]
        chunks = [request.next_chunk(count) for request, count in plan]
        if with_runs := add_runs(self.scheduler, self.runner.capacity, requests, chunks):
            chunks, picks = with_runs, self.runner.step(with_runs)
        elif self.speculator and all(count == 1 and not request.gap for request, count in plan):
            chunks, picks = self.speculator.step(requests, chunks)
        else:
            picks = self.runner.step(chunks)
        now = time.perf_counter()
        if (tokens := sum(count for _, count in plan)) - len(plan) >= self.runner.capacity.block_size - 1:
            self.scheduler.tokens_beside_streams = int(tokens * PAUSE_SECONDS / (now - started))
        self.statistics.batch_size.observe(len(chunks))
        for request, output in self._acceptor.accept(requests, chunks, split(picks, chunks)).items():
            if output:
                if isinstance(output, Delta):
                    self._count(request, len(output.token_ids), now)
                if type(output) is not Delta:
                    self._retire(request)  # first, so that whoever sees the end finds nothing left behind
                request.mailbox.put(output)

    def _count(self, request: Request, tokens: int, now: float) -> None:
        waited, request.last_output = now - request.last_output, now
        if tokens == request.generated:
            self.statistics.count_start(request.prompt_tokens, request.tokens_cached or 0, tokens, waited)
        else:
            self.statistics.count_more(tokens, waited)

    def _retire(self, request: Request) -> None:
        if request in self._unfinished:
            if request not in self._suspended:
                self.scheduler.remove(request)
            self._suspended.discard(request)
            with self._lock:
                self._unfinished.discard(request)

    def _suspend(self, request: Request) -> None:
        if request in self._unfinished and request not in self._suspended:
            self.scheduler.remove(request)
            self._suspended.add(request)

    def _resume(self, request: Request) -> None:
        if request in self._suspended:
            self._suspended.remove(request)
            self.scheduler.waiting.append(request)

    def _refuse_after_fork(self) -> None:
        """A forked child has none of the engine's threads, so it would wait for ever."""
        if os.getpid() != self._process:
            raise UnavailableError(
                "this model was loaded before the process forked, and its threads stayed in the parent; call "
                'gptserve.load() in each worker, best under multiprocessing.get_context("spawn"), '
                "or share one model between threads"
            )

    def _ending(self) -> UnavailableError:
        return UnavailableError(
            "the engine has failed" if self._ended == "failed" else "the engine is shutting down"
        )
