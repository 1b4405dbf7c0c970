"""The steps of a schedule, carried out on lists of numbers in place of devices."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pydevsync._transport.schedules import copying, reducing
from pydevsync._transport.schedules.steps import PieceSizes

DEVICE_COUNT = 5
PIECE_SIZES = PieceSizes(smallest=128, largest=256)

sizes = st.integers(1, 2000)
device_numbers = st.integers(0, DEVICE_COUNT - 1)
device_tuples = st.lists(device_numbers, min_size=1, max_size=4).map(tuple)


@st.composite
def copied_leaves(draw):
    source, *targets = draw(st.lists(device_numbers, min_size=2, unique=True))
    return copying.Leaf(draw(sizes), source, tuple(targets))


reduced_leaves = st.builds(reducing.Leaf, size=sizes, inputs=device_tuples, outputs=device_tuples)


class Memory:
    """Buffers in which each byte is a tuple of the (buffer, offset) pairs that it was made from.

    So a reduction is a concatenation, which shows both its inputs and their order.
    """

    def __init__(self):
        self.buffers = []
        self.devices = []

    def add_input(self, device, size):
        number = len(self.buffers)
        return self._add(device, [((number, offset),) for offset in range(size)])

    def add_empty(self, device, size):
        return self._add(device, [None] * size)

    def _add(self, device, buffer):
        self.buffers.append(buffer)
        self.devices.append(device)
        return buffer

    def run(self, schedule):
        for device, size in enumerate(schedule.scratch_sizes):
            self.add_empty(device, size)
        for step in schedule.steps:
            for job in step.jobs:
                inputs = [self._read(step.source, location, job.size) for location in job.reads]
                for buffer, start in job.writes:
                    self._read(step.target, (buffer, start), job.size)
                    self.buffers[buffer][start : start + job.size] = combine(inputs)

    def _read(self, device, location, size):
        buffer, start = location
        assert self.devices[buffer] == device
        assert start + size <= len(self.buffers[buffer])
        return self.buffers[buffer][start : start + size]


def combine(inputs):
    return [sum(values, ()) for values in zip(*inputs, strict=True)]


@settings(max_examples=25)
@given(st.lists(copied_leaves(), min_size=1, max_size=3))
def test_every_byte_is_copied_to_every_target(leaves):
    memory = Memory()
    checks = []
    for leaf in leaves:
        source = memory.add_input(leaf.source, leaf.size)
        for device in leaf.targets:
            checks.append((memory.add_empty(device, leaf.size), list(source)))

    memory.run(copying.make_schedule(tuple(leaves), DEVICE_COUNT, PIECE_SIZES))

    for target, expected in checks:
        assert target == expected


@settings(max_examples=25)
@given(st.lists(reduced_leaves, min_size=1, max_size=3))
def test_every_output_gets_the_inputs_combined_in_order(leaves):
    memory = Memory()
    checks = []
    for leaf in leaves:
        expected = combine([memory.add_input(device, leaf.size) for device in leaf.inputs])
        for device in leaf.outputs:
            checks.append((memory.add_empty(device, leaf.size), expected))

    memory.run(reducing.make_schedule(tuple(leaves), DEVICE_COUNT, PIECE_SIZES))

    for output, expected in checks:
        assert output == expected
