"""One model's engine: the step (plan, run, commit), the thread that repeats it, and the way in and out."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import QueueingRunner, Runner, Wait
from gptserve.engine.admission import Admission, is_batch
from gptserve.engine.embedding import EmbeddingOptions
from gptserve.engine.errors import InvalidRequestError, QueueFullError, UnavailableError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.plan import Lookahead, Plan
from gptserve.engine.request import Request, RequestGroup
from gptserve.engine.results import Completion, Delta, is_last
from gptserve.engine.scheduling.scheduler import Scheduler
from gptserve.engine.snapshot import EngineSnapshot, Statistics, Status
from gptserve.engine.time_slicer import TimeSlicer
from gptserve_model.chat.prompts import ChatPrompts
from gptserve_model.info import ModelInfo

log = logging.getLogger(__name__)
STALL_SECONDS = 60.0  # Steps are planned to take a tenth of a second, so one that takes this long has hung.


class _Launched(NamedTuple):
    """A step that the runner has been given, and that is not yet committed."""

    plan: Plan
    wait: Wait
    time: float


class Engine:
    """Batches requests for one runner.

    `start` gives it a thread that calls `step` while there is work; without one, call `step` yourself. The
    other methods may be called from any thread. They reach the scheduler only as commands in a queue, which
    is read between steps.
    """

    def __init__(
        self,
        model: ModelInfo,
        runner: Runner,
        lookaheads: Sequence[Lookahead] = (),
        *,
        max_queue: int | None = None,
        threads: int = 1,
        time_slicer: TimeSlicer | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.model, self.runner = model, runner
        self.chat = ChatPrompts(model)
        self.on_failure: Callable[[], None] = lambda: None
        self._admission = Admission(model, runner.capacity)
        self._scheduler = Scheduler(runner.capacity, lookaheads, threads)
        self._statistics = Statistics()
        self._max_queue, self._time_slicer, self._clock = max_queue, time_slicer or TimeSlicer(), clock
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._suspended: set[Request] = set()  # These are unfinished, but out of the scheduler.
        self._queue = runner if isinstance(runner, QueueingRunner) else None
        self._queued: _Launched | None = None  # The device goes on with this while the host commits.
        self._process = os.getpid()
        self._thread: threading.Thread | None = None

        self._lock = threading.Lock()  # It guards the next two.
        self._unfinished: set[Request] = set()
        self._ended: Literal["stopped", "failed"] | None = None

    def step(self) -> bool:
        """Advance the batch by one forward pass. Returns False if there was nothing to do."""
        while not self._commands.empty():
            self._commands.get()()
        if self._ended or not self._has_work:
            return False

        plan, wait, started = self._queued or self._launch(
            self._scheduler.plan(self._clock(), should_stop=lambda: not self._commands.empty())
        )
        # A step that is left in the device's queue would run in another engine's turn, and at its expense.
        overlaps = self._queue and not self._time_slicer.is_contended
        following = self._scheduler.plan_after(plan) if overlaps else None
        queued = self._launch(following) if following else None
        sampled = wait()
        now = self._clock()
        self._queued = queued and queued._replace(time=now)  # The device can begin it only now.
        outputs = self._scheduler.commit(plan, sampled, now - started)

        self._statistics.batch_size.observe(len(plan.entries))
        for request, output in outputs:
            if isinstance(output, Delta):
                self._count(request, len(output.token_ids), now)
            if is_last(output):  # It is forgotten first, so that whoever sees its end finds its place free.
                self._forget(request)
            request.outbox.put(output)
        return True

    def warm_up(self) -> None:
        """Take one short request down the real path, so that a model which cannot run fails at once."""
        request = self.prepare([0, 0], GenerationOptions(max_new_tokens=1, on_context_full="slide"))
        self.submit(request)
        self.wait_for(request)
        self._statistics = Statistics()

    def start(self) -> Self:
        self._thread = threading.Thread(target=self._run, name="gptserve-engine", daemon=True)
        self._thread.start()
        return self

    def stop(self) -> None:
        """Fail the unfinished requests after the current step, and end the threads."""
        self._commands.put(partial(self._end, "stopped"))

    def close(self) -> None:
        """`stop`, and wait for it, unless the engine hangs."""
        self.stop()
        if self._thread is None:
            self._shut_down()
        elif threading.current_thread() is not self._thread and self._ended != "failed":
            self._thread.join(STALL_SECONDS)

    def prepare(self, prompt: Any, options: GenerationOptions) -> Request:
        """A checked request, not yet started. It takes time in proportion to the prompt."""
        return self.prepare_choices(prompt, options, 1)[0]

    def prepare_choices(self, prompt: Any, options: GenerationOptions, count: int) -> list[Request]:
        """Requests for `count` different answers to text, token ids or a `Prompt`."""
        self._refuse_after_fork()
        return self._admission.prepare(prompt, options, count)

    def prepare_embeddings(self, inputs: Any, options: EmbeddingOptions) -> list[Request]:
        """A request for a text or token ids, or for each in a list. Each ends with its `embedding.vector`."""
        self._refuse_after_fork()
        graph = self.runner.graph
        if graph is None:
            raise InvalidRequestError(
                "model",
                f"{self.model.name} runs on the module backend, which sees its logits and no hidden state, "
                "so it has no embeddings",
            )
        width, requests = graph.widths[graph.hidden], []
        for index, given in enumerate(inputs if is_batch(inputs) else [inputs]):
            try:
                requests.append(self._admission.prepare_embedding(given, options, width))
            except InvalidRequestError as error:
                if given is inputs or error.param != "input":
                    raise
                raise type(error)("input", f"at index {index}, {error.problem}") from None
        return requests

    def submit(self, *requests: Request) -> None:
        """Start a group of requests, all or none. Their output arrives in their outboxes.

        However many embeddings a group has, they take no more places than one batch.
        """
        self._refuse_after_fork()
        now, group, places = self._clock(), RequestGroup(), self.runner.capacity.sequences
        if len(requests) > places and requests[0].embedding:
            requests, group.backlog = requests[:places], OrderedDict.fromkeys(requests[places:])
            for request in group.backlog:
                request.last_output_time, request.group = now, group
        with self._lock:
            self.check_queue(len(requests))
            for request in requests:
                if completion := request.answer.without_computing():
                    request.outbox.put(completion)
                    continue
                request.last_output_time, request.group = now, group
                self._unfinished.add(request)
                self._commands.put(partial(self._scheduler.add, request))

    def check_queue(self, count: int) -> None:
        """Raise what submitting this many requests now would raise."""
        if self._ended:
            raise self._unavailable()
        if self._max_queue is None:
            return
        places = self.runner.capacity.sequences + self._max_queue
        if count > places:
            raise InvalidRequestError(
                "n", f"this server's --max-batch and --max-queue hold {places} answers in all"
            )
        if len(self._unfinished) + count > places:
            raise QueueFullError(f"the batch and the queue of {self._max_queue} are full; try again")

    def follow(self, request: Request, streaming: bool = True) -> Iterator[Delta]:
        """Block for a submitted request's deltas, and cancel it if they are not read to the end."""
        arrived = threading.Event()
        request.outbox.listen(lambda _: arrived.set(), streaming)
        try:
            while not isinstance(delta := request.outbox.take(), Completion):
                if delta:
                    yield delta
                self._refuse_after_fork()
                arrived.wait()
                arrived.clear()
            yield delta
        finally:
            self.cancel(request)

    def wait_for(self, request: Request) -> Completion:
        """Block for a submitted request's whole answer."""
        (completion,) = self.follow(request, streaming=False)
        assert isinstance(completion, Completion)
        return completion

    def cancel(self, request: Request) -> None:
        """Stop work on a request by the next step. It is harmless if the request has ended or never began."""
        if backlog := request.group.backlog:
            with self._lock:
                backlog.pop(request, None)
        if request in self._unfinished:
            self._commands.put(partial(self._cancel, request))

    def suspend(self, request: Request) -> None:
        """Stop work on a request and free its blocks, but keep its answer so far for `resume`."""
        if request in self._unfinished:
            self._commands.put(partial(self._suspend, request))

    def resume(self, request: Request) -> None:
        """Go on with a suspended request. As after a preemption, its answer does not change."""
        self._commands.put(partial(self._resume, request))

    def attention_maps(self, tokens: list[int], layers: list[int], heads: list[int]) -> NDArray[np.float32]:
        """[layer, head, query, key], computed on the caller's thread, outside the engine's steps."""
        from gptserve.backends.reference.attention_maps import attention_maps  # It needs torch.

        assert self.runner.graph, "a model with no graph has no layers to ask for"
        return attention_maps(self.runner.graph, self.runner.read_back, tokens, layers, heads)

    @property
    def status(self) -> Status:
        """A hang shows only to a caller who asks regularly, because that tells it from a pause."""
        return self._ended or ("stalled" if self._time_slicer.held_seconds() > STALL_SECONDS else "ok")

    def fail_if_stalled(self) -> None:
        """A hung step cannot be interrupted, so give up on the engine and tell everyone who waits."""
        if self.status == "stalled":
            log.error("The engine failed: one step has taken over %g s.", STALL_SECONDS)
            self._end("failed")

    def snapshot(self) -> EngineSnapshot:
        scheduler, runner = self._scheduler, self.runner
        running = len(scheduler.running)
        return EngineSnapshot(
            model=self.model.name,
            device=runner.device,
            backend=runner.backend,
            dtype=runner.dtype,
            status=self.status,
            running=running,
            waiting=max(0, len(self._unfinished) - len(self._suspended) - running),
            kv_blocks=runner.capacity.blocks,
            kv_blocks_used=scheduler.kv_cache.pool.used,
            kv_blocks_cached=scheduler.kv_cache.pool.cached,
            preemptions=scheduler.preemptions,
            tokens_guessed=scheduler.tokens_guessed,
            guesses_accepted=scheduler.guesses_accepted,
            statistics=self._statistics.copy(),
        )

    @property
    def _has_work(self) -> bool:
        return self._scheduler.has_work or self._queued is not None

    def _launch(self, plan: Plan) -> _Launched:
        """A runner with no queue computes the step when it is waited for."""
        chunks, now = plan.chunks(), self._clock()
        if len(chunks) < len(plan.entries):
            plan.embed(self.runner)
            if not chunks:
                return _Launched(plan, list, now)
        wait = self._queue.launch(chunks) if self._queue else partial(self.runner.step, chunks)
        return _Launched(plan, wait, now)

    def _run(self) -> None:
        try:
            while not self._ended:
                if self._has_work:
                    with self._time_slicer.turn(self):
                        self.step()
                else:
                    self._time_slicer.leave(self)
                    self._commands.get()()  # This is where an idle engine sleeps.
        except BaseException:  # A panic in a library that is written in Rust is no Exception.
            log.exception("The engine failed.")
            self._end("failed")
        self._shut_down()

    def _shut_down(self) -> None:
        self._time_slicer.leave(self)
        self._end("stopped")
        self._scheduler.close()
        self.runner.close()

    def _end(self, how: Literal["stopped", "failed"]) -> None:
        """Fail every unfinished request. Only the first call counts."""
        with self._lock:
            if self._ended:
                return
            self._ended = how
            unfinished, self._unfinished = self._unfinished, set()
        for request in unfinished:
            request.outbox.put(self._unavailable())
        if how == "failed":
            self.on_failure()

    def _count(self, request: Request, new_tokens: int, now: float) -> None:
        answer, seconds = request.answer, now - request.last_output_time
        request.last_output_time = now
        if new_tokens == answer.length:
            self._statistics.count_first(answer.prompt_tokens, answer.cached_tokens or 0, new_tokens, seconds)
        else:
            self._statistics.count_more(new_tokens, seconds)

    def _forget(self, request: Request) -> None:
        with self._lock:
            self._unfinished.discard(request)
            if (backlog := request.group.backlog) and not self._ended:
                # It joins the unfinished before it leaves the backlog, so that `cancel` cannot miss it.
                successor = next(iter(backlog))
                self._unfinished.add(successor)
                del backlog[successor]
                self._scheduler.add(successor)

    def _cancel(self, request: Request) -> None:
        self._suspend(request)
        self._suspended.discard(request)
        self._forget(request)

    def _suspend(self, request: Request) -> None:
        if request in self._unfinished and request not in self._suspended:
            self._scheduler.remove(request)
            self._suspended.add(request)

    def _resume(self, request: Request) -> None:
        if request in self._suspended:
            self._suspended.remove(request)
            self._scheduler.add(request)

    def _refuse_after_fork(self) -> None:
        """A forked child has none of the engine's threads, so it would wait for ever."""
        if os.getpid() != self._process:
            raise UnavailableError(
                "this model was loaded before the process forked, and its threads stayed in the parent; call "
                'gptserve.load() in each worker, best under multiprocessing.get_context("spawn"), '
                "or share one model between threads"
            )

    def _unavailable(self) -> UnavailableError:
        return UnavailableError(
            "the engine has failed" if self._ended == "failed" else "the engine is shutting down"
        )
