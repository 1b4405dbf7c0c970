"""Large collectives keep every link busy, with just the waits that they need."""

import contextlib
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pydevsync
from pydevsync._backends import backend_for
from pydevsync._backends.reference import REFERENCE
from pydevsync._transport import health, links
from pydevsync._transport.schedules import reducing, running
from pydevsync._transport.schedules.steps import PieceSizes
from pydevsync._transport.streams import current_streams, on_streams
from pydevsync.testing import check_streams, faulty_pair, timeline, traffic
from support import emulator
from support.collectives import NAMES, REDUCING, call, meaning
from support.fixtures import using
from support.numerics import STRIDES, assert_same, strided

pytestmark = pytest.mark.usefixtures("unprobed", "small_pieces")


@pytest.fixture(params=["our copy", "torch's copy"])
def each_copy(request, devices):
    """Runs a test with the native call that queues a schedule, and with torch's own copies."""
    with using(emulator.backend() if request.param == "our copy" else REFERENCE, devices):
        yield


def run_checked(name, devices, *, drop_wait=-1, length=2000):
    """Check a collective for races, and return its traffic.

    Inputs are written just before the call and just after it, when the outputs are read too.
    """
    values = torch.arange(float(length))
    inputs = [values.to(device) for device in devices]
    with check_streams(drop_wait=drop_wait):
        for index, tensor in enumerate(inputs):
            tensor.mul_(index + 1)
        with traffic() as counts:
            results = call(name, inputs, devices)
        for tensor in inputs:
            tensor.zero_()
        results = [result + 0 for result in results]
    assert_same(results, meaning(name, [values * (index + 1) for index in range(len(devices))]))
    return counts


@pytest.mark.virtual
@pytest.mark.filterwarnings("ignore:pydevsync")
@pytest.mark.parametrize("has_bad_pairs", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_nothing_races_and_each_wait_is_needed(
    each_copy, devices, monkeypatch, name, has_bad_pairs
):
    """Four devices and 8,000 bytes take several stages, so that working memory is reused."""
    monkeypatch.setattr(links, "_PIECE_BYTES", 1 << 20)
    devices = devices[:4]
    length = 4000 if name == "reduce_scatter" else 2400
    with contextlib.ExitStack() as stack:
        if has_bad_pairs:
            for source, target in [(0, 1), (2, 0), (2, 3)]:
                stack.enter_context(faulty_pair(devices[source], devices[target], "garbage"))
        run_checked(name, devices, length=length)
        with on_streams([torch.Stream(device) for device in devices]):
            counts = run_checked(name, devices, length=length)
        assert counts.host_waits == 0 and counts.waits > 0
        for wait in range(counts.waits):
            with pytest.raises(AssertionError, match="check_streams"):
                run_checked(name, devices, drop_wait=wait, length=length)


# What the busiest link must carry, in units of one input, and by what factor we may exceed that.
LEAST_AND_SLACK = {
    "all_reduce": (1.75, 1.01),
    "all_gather": (7, 1.01),
    "reduce_scatter": (0.875, 1.01),
    "all_to_all": (0.875, 1.01),
    "gather": (7, 1.01),
    "scatter": (0.875, 1.01),
    "broadcast": (1, 2.1),
    "reduce": (1, 2.1),
}


def span_of(work):
    """Return how long a second call of ``work`` takes, if each link carries a byte per tick."""
    work()
    with timeline(peer_bandwidth=1) as line:
        work()
    return line.span


@pytest.fixture
def smallest_piece(monkeypatch):
    """Scales the sizes of pieces down, and gives the smallest."""
    monkeypatch.setattr(running, "PIECE_SIZES", PieceSizes(smallest=4 << 10, largest=32 << 10))
    return 4 << 10


@pytest.mark.virtual
@pytest.mark.parametrize("name", NAMES)
def test_eight_devices_keep_their_links_busy(each_copy, devices, smallest_piece, name):
    devices = devices[:8]
    inputs = [torch.ones(2 * smallest_piece).to(device) for device in devices]
    least, slack = LEAST_AND_SLACK[name]
    assert span_of(lambda: call(name, inputs, devices)) <= slack * least * inputs[0].nbytes


@pytest.mark.virtual
@pytest.mark.parametrize("name", ["broadcast", "reduce"])
@pytest.mark.parametrize(("tensors", "slack"), [(1, 1.26), (37, 1.45)])
def test_a_long_relay_is_nearly_as_fast_as_one_link(
    each_copy, devices, smallest_piece, name, tensors, slack
):
    """Our copy orders only the sender, so copies of unequal sizes may meet at a receiver."""
    length = 16 * smallest_piece // tensors
    trees = [[torch.ones(length).to(device) for _ in range(tensors)] for device in devices[:8]]
    assert span_of(lambda: call(name, trees, devices[:8])) <= slack * tensors * 4 * length


@pytest.mark.virtual
def test_one_long_piece_of_an_all_gather_is_relayed(each_copy, devices, smallest_piece):
    pieces = [torch.rand(length) for length in [16 * smallest_piece] + [9] * 7]
    placed = [piece.to(device) for piece, device in zip(pieces, devices, strict=False)]
    assert span_of(lambda: pydevsync.all_gather(placed)) <= 1.33 * pieces[0].nbytes
    with check_streams():
        results = pydevsync.all_gather(placed)
    assert_same(results, [torch.cat(pieces)] * 8)


@pytest.mark.virtual
def test_many_small_tensors_keep_the_links_busy_too(each_copy, devices, monkeypatch):
    monkeypatch.setattr("pydevsync._transport.copies.PACKET_BYTES", 1 << 20)
    trees = [[torch.ones(64).to(device) for _ in range(64)] for device in devices[:8]]
    assert span_of(lambda: pydevsync.all_reduce(trees)) <= 1.01 * 1.75 * 64 * 256


@pytest.mark.virtual
@pytest.mark.parametrize("name", NAMES)
def test_a_tiny_collective_uses_no_side_stream(each_copy, devices, monkeypatch, name):
    monkeypatch.delattr(running, "run")
    run_checked(name, devices[:4], length=8)


@pytest.mark.virtual
@pytest.mark.parametrize("name", ["scatter", "gather"])
def test_pinned_memory_feeds_all_devices_at_once(devices, name):
    values = torch.rand(4, 1000)
    pinned = values.pin_memory()
    pieces = pydevsync.scatter(values, devices[:4])

    def work():
        if name == "gather":
            return pydevsync.gather(pieces, out=pinned.zero_()).clone()
        sent = pydevsync.scatter(pinned.copy_(values), devices[:4])
        pinned.zero_()
        return sent

    with timeline(host_bandwidth=1) as line, check_streams(), traffic() as counts:
        result = work()
    assert_same(result, values if name == "gather" else list(values.split(1)))
    assert (line.span, counts.waits) == (4000, 4)
    for wait in range(counts.waits):
        with pytest.raises(AssertionError), check_streams(drop_wait=wait):
            assert_same(work(), result)


def reduce_in_order(inputs, op):
    """Reduce from first to last, with 16-bit floats widened to float32."""
    dtype = inputs[0].dtype
    compute_dtype = torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype
    combine = {"sum": torch.add, "max": torch.maximum}[op]
    return functools.reduce(combine, [tensor.cpu().to(compute_dtype) for tensor in inputs]).to(
        dtype
    )


@pytest.mark.virtual
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", NAMES)
def test_random_trees_have_the_bits_of_a_loop(each_copy, devices, name, seed):
    """Devices repeat and come in any order, and the leaves of one tree are on several."""
    rng = random.Random(f"{name} {seed}")
    repeats_devices = seed % 2 == 1
    has_integers = seed % 2 == 1
    spreads_each_tree = seed > 3
    count = rng.randint(2, 5)
    chosen = rng.choices(devices[:5], k=count) if repeats_devices else rng.sample(devices, count)
    op = rng.choice(["sum", "max"])
    dim = rng.randrange(2)
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
    if has_integers:
        dtypes.append(torch.int16)
    columns = []
    for _ in range(5):
        shape = rng.choice([(3, 5), (0, 4), (37, 41), (64, 9)])
        dtype = rng.choice(dtypes)
        leaf_devices = rng.sample(chosen, count) if spreads_each_tree else chosen
        values = [(torch.randn(shape) * 50).to(device, dtype) for device in leaf_devices]
        columns.append([strided(value, rng.choice(STRIDES)) for value in values])
    trees = [list(tree) for tree in zip(*columns, strict=True)]

    with check_streams():
        results = call(name, trees, chosen, dim=dim, op=op)
    for inputs, outputs in zip(columns, zip(*results, strict=True), strict=True):
        if name in REDUCING:
            # The maximum of equal tensors is that tensor, so this only hands out the result.
            expected = meaning(name, [reduce_in_order(inputs, op)] * count, dim=dim, op="max")
        else:
            expected = meaning(name, [tensor.cpu() for tensor in inputs], dim=dim)
        assert_same(list(outputs), list(expected))


@pytest.mark.virtual
@pytest.mark.parametrize("name", ["all_reduce", "reduce"])
def test_working_memory_does_not_grow_with_the_tensor(devices, name):
    inputs = [torch.ones(20_000).to(device) for device in devices[:4]]
    call(name, inputs, devices[:4])
    torch.accelerator.reset_peak_memory_stats(1)
    results = call(name, inputs, devices[:4])
    peak = torch.accelerator.max_memory_allocated(1) - torch.accelerator.memory_allocated(1)
    assert results and 0 < peak <= 2 * 4 * running.PIECE_SIZES.largest


@pytest.mark.virtual
def test_threads_share_the_side_streams(each_copy, devices):
    def work(value):
        with on_streams([torch.Stream(device) for device in devices[:3]]):
            inputs = [torch.full((900,), value, device=device) for device in devices[:3]]
            return [total.cpu() for total in pydevsync.all_reduce(inputs)]

    work(0.0)
    with check_streams(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, map(float, range(12))))
    assert_same(results, [[torch.full((900,), 3.0 * value)] * 3 for value in range(12)])


@pytest.mark.virtual
def test_a_failed_runtime_call_leaves_no_copy_behind(emulated, devices):
    inputs = [torch.ones(400, device=device) for device in devices[:3]]
    pydevsync.all_reduce(inputs)
    for calls in itertools.count(step=3):
        emulated.pds_fail_after(calls, 700)
        with check_streams():
            try:
                pydevsync.all_reduce(inputs)
                break
            except RuntimeError as error:
                assert "CUDA error 700" in str(error)
            for tensor in inputs:
                tensor.mul_(1)
    assert calls > 30 and not emulated.pds_fail_after(-1, 0)


@pytest.mark.virtual
@pytest.mark.parametrize("failing", [0, 4, 9])
def test_a_failed_copy_of_torch_restores_the_streams(devices, monkeypatch, failing):
    inputs = [torch.ones(400, device=device) for device in devices[:3]]
    pydevsync.all_reduce(inputs)
    calls = itertools.count()

    queue = running._TorchQueue._queue

    def interrupted(*args):
        if next(calls) == failing:
            raise KeyboardInterrupt
        queue(*args)

    monkeypatch.setattr(running._TorchQueue, "_queue", interrupted)
    streams = current_streams(devices[:3])
    with check_streams():
        with pytest.raises(KeyboardInterrupt):
            pydevsync.all_reduce(inputs)
        for tensor in inputs:
            tensor.mul_(1)
    assert current_streams(devices[:3]) == streams
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.virtual
def test_only_the_pairs_of_a_ring_are_probed(devices):
    pydevsync.broadcast(torch.ones(2000, device=devices[0]), devices)
    assert sorted(health._faults) == [(index, index + 1) for index in range(15)]


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("emulated", marks=pytest.mark.virtual),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
def test_one_gpu_can_play_every_part_of_a_schedule(backend):
    """So a machine with one GPU runs the native copies, events and kernels of a schedule."""
    assert backend_for(backend.device).name == "cuda"
    inputs = [torch.randn(5000).to(backend.device, torch.bfloat16) for _ in range(3)]
    outputs = list(map(torch.empty_like, inputs))
    leaf = reducing.Leaf(inputs[0].nbytes, inputs=(0, 1, 2), outputs=(0, 1, 2))
    schedule = reducing.make_schedule((leaf,), 3, running.PIECE_SIZES)
    running.run(schedule, [backend.device] * 3, [*inputs, *outputs], [torch.bfloat16])
    assert_same(outputs, [reduce_in_order(inputs, "sum")] * 3)
