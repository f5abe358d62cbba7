"""The scheduler against a model of the KV pool."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gptserve.backends.runner import Capacity
from gptserve.engine.scheduler import Scheduler, Sequence

CONTEXT, BLOCK = 12, 4


class Simulation:
    """Each slot of the pool remembers the prefix that it was computed from."""

    def __init__(self, capacity):
        self.capacity, self.scheduler = capacity, Scheduler(capacity)
        self.slots, self.remaining, self.fresh = {}, {}, iter(range(10**9))

    def arrive(self, prompt, new_tokens):
        sequence = Sequence([next(self.fresh) for _ in range(prompt)], CONTEXT)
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
        assert len(set(held)) == len(held) == self.scheduler.blocks_used
        assert set(held) <= set(range(self.capacity.blocks))
        for sequence, count in plan:
            assert 0 < count <= sequence.gap
            window = sequence.tokens[-CONTEXT:]
            for position in range(sequence.tokens_computed + count):
                slot = (sequence.blocks[position // BLOCK], position % BLOCK)
                if position >= sequence.tokens_computed:
                    self.slots[slot] = window[: position + 1]
                assert self.slots[slot] == window[: position + 1]
            sequence.tokens_computed += count
            if sequence.gap == 0:
                sequence.append(next(self.fresh))
                self.remaining[sequence] -= 1
                if not self.remaining[sequence]:
                    self.leave(sequence)
        return plan


events = st.one_of(
    st.tuples(st.just("arrive"), st.integers(1, 16), st.integers(1, 14)),
    st.tuples(st.just("cancel"), st.integers(0, 50)),
    st.tuples(st.just("steps"), st.integers(1, 6)),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.integers(3, 9), st.integers(1, 6), st.integers(1, 20), st.lists(events, min_size=8, max_size=50))
def test_every_request_finishes_on_its_own_kv(blocks, sequences, step_tokens, script):
    world = Simulation(Capacity(BLOCK, blocks, sequences, step_tokens))
    for kind, *values in script:
        if kind == "arrive":
            world.arrive(*values)
        elif kind == "cancel" and world.remaining:
            world.leave(list(world.remaining)[values[0] % len(world.remaining)])
        elif kind == "steps":
            for _ in range(values[0]):
                world.step()
    for _ in range(50 * 14 * CONTEXT * 2):
        if not world.step():
            break
    assert not world.remaining
    assert not world.scheduler.running and not world.scheduler.waiting
    assert world.scheduler.blocks_used == 0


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
