"""The scheduler against a model of the KV pool."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gptserve.backends.interface import Capacity
from gptserve.engine.scheduling.scheduler import Client, Scheduler, Sequence

CONTEXT, BLOCK = 12, 4


class Simulation:
    """Each slot of the pool remembers the prefix that it was computed from."""

    def __init__(self, capacity):
        self.capacity, self.scheduler = capacity, Scheduler(capacity)
        self.many = Client()
        self.slots, self.remaining, self.computed, self.steps = {}, {}, 0, 0

    def arrive(self, prompt, new_tokens, common=0, scored=False):
        """Its first `common` tokens are everyone's. All continue alike, so answers can be shared too."""
        own = [1 + self.steps % 3] * prompt
        sequence = Sequence(([0] * common + own)[:prompt], CONTEXT)
        sequence.first_draw = 0 if scored and prompt <= CONTEXT else sequence.first_draw
        sequence.client = self.many if common % 2 and common < 9 else sequence.client
        self.remaining[sequence] = new_tokens
        self.scheduler.waiting.append(sequence)
        return sequence

    def leave(self, sequence):
        self.scheduler.remove(sequence)
        del self.remaining[sequence]

    def step(self):
        plan = self.scheduler.schedule()
        assert bool(plan) == bool(self.remaining)
        assert sum(count for _, count in plan) <= self.capacity.step_tokens
        assert len(self.scheduler.running) <= self.capacity.sequences
        held = [block for sequence in self.remaining for block in sequence.blocks]
        assert len(set(held)) == self.scheduler.pool.used
        assert set(held) <= set(range(self.capacity.blocks))
        before, written = dict(self.slots), set()
        for sequence, count in plan:
            assert 0 < count <= sequence.gap
            assert sequence.window_start + sequence.tokens_computed <= sequence.first_draw
            window, end = sequence.tokens[-CONTEXT:], sequence.tokens_computed + count
            guesses = self.scheduler.lend(sequence, self.steps % 4) if sequence.gap == 1 else 0
            for position in range(end + guesses):
                slot = (sequence.blocks[position // BLOCK], position % BLOCK)
                if position < sequence.tokens_computed:
                    assert before[slot] == window[: position + 1]
                    continue
                assert slot not in written
                written.add(slot)
                self.slots[slot] = window[: position + 1] if position < end else "a wrong guess"
                for later in range(slot[1] + 1, BLOCK):  # as in the kernels, a write may spoil these
                    self.slots[slot[0], later] = None
        for sequence, count in plan:
            self.computed += count
            sequence.tokens_computed += count
            sequence.first_draw = max(sequence.first_draw, sequence.window_start + sequence.tokens_computed)
            if sequence.gap == 0:
                sequence.extend([0])
                self.remaining[sequence] -= 1
                if not self.remaining[sequence]:
                    self.leave(sequence)
        self.steps += 1
        return plan

    def finish(self):
        for _ in range(50 * 14 * CONTEXT * 2):
            if not self.step():
                break
        assert not self.remaining


events = st.one_of(
    st.tuples(st.just("arrive"), st.integers(1, 16), st.integers(1, 14), st.integers(0, 12), st.booleans()),
    st.tuples(st.just("cancel"), st.integers(0, 50)),
    st.tuples(st.just("steps"), st.integers(1, 6)),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.integers(3, 9),
    st.integers(1, 6),
    st.integers(1, 20),
    st.integers(0, 9),
    st.lists(events, min_size=8, max_size=50),
)
def test_every_request_finishes_on_its_own_kv(blocks, sequences, step_tokens, cached, script):
    world = Simulation(Capacity(BLOCK, blocks, sequences, step_tokens, cached))
    for kind, *values in script:
        if kind == "arrive":
            world.arrive(*values)
        elif kind == "cancel" and world.remaining:
            world.leave(list(world.remaining)[values[0] % len(world.remaining)])
        elif kind == "steps":
            for _ in range(values[0]):
                world.step()
    world.finish()
    assert not world.scheduler.running and not world.scheduler.waiting
    assert world.scheduler.pool.used == 0


def test_streams_keep_flowing_while_a_prompt_is_chunked():
    world = Simulation(Capacity(BLOCK, 20, 4, step_tokens=4))
    stream = world.arrive(1, 10)
    world.step()
    prompt = world.arrive(9, 1)
    assert [world.step() for _ in range(3)] == [[(stream, 1), (prompt, 3)]] * 3


def test_sliding_windows_take_turns():
    world = Simulation(Capacity(BLOCK, 20, 4, step_tokens=CONTEXT))
    sliders = [world.arrive(CONTEXT, 100) for _ in range(3)]
    for _ in range(30):
        world.step()
    assert [world.remaining[slider] for slider in sliders] == [90, 90, 90]


def test_a_long_prompt_does_not_keep_a_short_one_waiting():
    world = Simulation(Capacity(BLOCK, 20, 4, step_tokens=2))
    long = world.arrive(12, 1)
    world.step()
    short = world.arrive(2, 1)
    assert [world.step() for _ in range(2)] == [[(short, 2)], [(long, 2)]]


def test_prompts_that_arrive_together_compute_their_common_blocks_once():
    world = Simulation(Capacity(BLOCK, 7, 5, step_tokens=3, cache_blocks=7))
    sequences = [world.arrive(9, 1, common=9) for _ in range(5)]
    world.finish()
    assert world.computed == 8 + 5
    assert [sequence.tokens_cached for sequence in sequences] == [0, 8, 8, 8, 8]


def test_old_prefixes_do_not_spread_over_the_pool_and_the_oldest_goes_first():
    world = Simulation(Capacity(BLOCK, 100, 4, step_tokens=20, cache_blocks=6))

    def cached(token):
        sequence = world.arrive(9, 1)
        sequence.tokens = [token] * 9
        world.finish()
        return sequence.tokens_cached

    assert [cached(token) for token in range(50)] == [0] * 50
    assert {block for block, _ in world.slots} == set(range(6))
    assert [cached(token) for token in (49, 48, 47)] == [8, 8, 4]


def test_a_client_who_fills_the_batch_makes_room_for_others_and_then_gets_it_back():
    world = Simulation(Capacity(BLOCK, 30, 4, step_tokens=50))
    crowd = [world.arrive(1, 10) for _ in range(8)]
    for sequence in crowd:
        sequence.client = world.many
    world.step()
    others = [world.arrive(2, 2) for _ in range(2)]
    for _ in range(2):
        assert {sequence for sequence, _ in world.step()} == {*crowd[:2], *others}
    assert {sequence for sequence, _ in world.step()} == set(crowd[:4])


def test_nobody_is_paused_for_a_request_that_would_still_not_fit():
    world = Simulation(Capacity(BLOCK, 4, 2, step_tokens=50, cache_blocks=4))
    crowd = [world.arrive(5, 3, common=5) for _ in range(4)]
    world.step()
    large = world.arrive(12, 1)
    order = [{sequence for sequence, _ in world.step()} for _ in range(6)]
    assert world.scheduler.preemptions == 0
    assert order[0] == set(crowd[:2])
    assert next(one for one in order if one - set(crowd[:2])) == {large}


def test_many_long_prompts_of_one_client_take_one_turn():
    world = Simulation(Capacity(BLOCK, 30, 8, step_tokens=2, cache_blocks=30))
    for _ in range(6):
        world.arrive(12, 1, common=7)
    world.step()
    short = world.arrive(2, 1)
    assert world.step() == [(short, 2)]
