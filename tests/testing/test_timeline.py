"""The timeline shows which work could overlap, on both kinds of virtual device."""

import json
import math
import random
import threading

import pytest
import torch
import torch.nn.functional as F

from pydevsync.testing import timeline

pytestmark = [pytest.mark.virtual, pytest.mark.both_kinds]
CPU = torch.device("cpu")
SIDE = 8
# With these rates, a product of two squares takes one second, and so does a copy of one.
RATES = {"flops": 2 * SIDE**3, "peer_bandwidth": 4 * SIDE**2, "host_bandwidth": 4 * SIDE**2}
PRODUCTS_ONLY = RATES | {"peer_bandwidth": math.inf, "host_bandwidth": math.inf}


@pytest.fixture
def squares(devices):
    return [torch.ones(SIDE, SIDE, device=device) for device in devices[:4]]


def wait_by_event(x, y):
    event = torch.accelerator.current_stream(x.device).record_event()
    event.synchronize()


def wait_by_stream(x, y):
    current = torch.accelerator.current_stream
    current(y.device).wait_stream(current(x.device))


NEEDLESS_WAITS = {
    "item": lambda x, y: x[0, 0].item(),
    "a blocking download": lambda x, y: x.cpu(),
    "a shape that depends on the data": lambda x, y: x.nonzero(),
    "the device": lambda x, y: torch.accelerator.synchronize(x.device),
    "an event": wait_by_event,
    "one stream for another": wait_by_stream,
    "the barriers of torch's copy": lambda x, y: x.to(y.device),
}


def test_independent_devices_overlap(squares):
    with timeline(**RATES) as result:
        for x in squares:
            x @ x @ x
    assert result.busy == {x.device: 2 for x in squares}
    assert (result.span, result.overlap, result.links) == (2, 4, {})


@pytest.mark.parametrize("wait", NEEDLESS_WAITS)
def test_a_planted_needless_wait_is_caught(squares, wait):
    x, y = squares[:2]
    with timeline(**PRODUCTS_ONLY) as result:
        x @ x
        NEEDLESS_WAITS[wait](x, y)
        y @ y
    assert (result.span, result.overlap) == (2, 1)


def test_a_wait_covers_only_the_work_before_its_event(squares):
    x, y = squares[:2]
    with timeline(**RATES) as result:
        x @ x
        event = torch.accelerator.current_stream(x.device).record_event()
        x @ x @ x
        event.wait(torch.accelerator.current_stream(y.device))
        y @ y @ y
    assert result.span == 3


def test_two_streams_share_a_device_but_a_copy_runs_beside_a_product(squares):
    x = squares[0]
    side = torch.Stream(x.device)
    with timeline(**RATES) as products:
        x @ x
        with side:
            x @ x
    with timeline(**RATES) as mixed:
        x @ x
        with side:
            x.to("cpu", non_blocking=True)
    assert products.span == 2
    assert (mixed.span, mixed.links) == (1, {(x.device, CPU): 1})


def test_a_device_receives_one_copy_at_a_time(squares):
    def span_of(pairs):
        with timeline(**RATES) as result:
            for source, target in pairs:
                with torch.Stream(squares[source].device), torch.Stream(squares[target].device):
                    squares[source].to(squares[target].device)
        return result.span

    assert span_of([(0, 1), (2, 3), (1, 0)]) == 1
    assert span_of([(1, 0), (2, 0), (3, 0)]) == 3
    assert span_of([(0, 1), (0, 2)]) == 2


def test_a_thread_is_held_back_by_its_own_waits_and_the_callers(squares):
    def work(x):
        (x @ x).sum().item()
        x @ x

    def in_a_thread(x):
        thread = threading.Thread(target=work, args=(x,))
        thread.start()
        thread.join()

    with timeline(**RATES) as result:
        in_a_thread(squares[0])
        in_a_thread(squares[1])
        work(squares[2])
        in_a_thread(squares[3])
    assert result.span == 3


@pytest.mark.parametrize(
    "operation",
    [
        lambda make: make(3, 5) @ make(5, 7),
        lambda make: make(2, 3, 5) @ make(2, 5, 7),
        lambda make: F.linear(make(2, 3, 5), make(7, 5), make(7)),
        lambda make: F.conv2d(make(2, 4, 9, 9), make(6, 4, 3, 3), stride=2),
        lambda make: F.conv_transpose1d(make(2, 4, 9), make(4, 6, 3)),
    ],
)
def test_products_are_counted_as_torch_counts_them(devices, operation):
    from torch.utils.flop_counter import FlopCounterMode

    def step(device):
        result = operation(lambda *shape: torch.ones(shape, device=device, requires_grad=True))
        result.sum().backward()

    with FlopCounterMode(display=False) as counter:
        step("cpu")
    with timeline(flops=1) as result:
        step(devices[1])
    assert result.busy == {devices[1]: counter.get_total_flops()}


@pytest.mark.parametrize("seed", range(5))
def test_the_span_lies_between_the_busiest_device_and_all_work_in_turn(squares, seed):
    rng = random.Random(seed)
    with timeline(**RATES) as result:
        for _ in range(40):
            x, y = rng.sample(squares, 2)
            x @ x
            if rng.random() < 0.3:
                rng.choice(list(NEEDLESS_WAITS.values()))(x, y)
    assert sum(result.busy.values()) == 40
    assert max(result.busy.values()) <= result.span <= 40 + sum(result.links.values())


def test_the_trace_has_a_slice_for_each_product_and_copy(squares, tmp_path):
    x, y = squares[:2]
    with timeline(**RATES, trace=tmp_path / "trace.json"):
        ((x @ x).to(y.device) @ y).sum().item()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {
        event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"
    }
    timed_events = [event for event in events if event["ph"] != "M"]
    shown = [(names[event["pid"]], event["name"], event["ts"]) for event in timed_events]
    assert shown == [
        (str(x.device), "product", 0),
        (str(x.device), f"copy from {x.device} to {y.device}", 1e6),
        (str(y.device), "product", 2e6),
        ("cpu", "host waits for stream", 3e6),
    ]


def test_an_empty_block_and_a_failed_one(squares):
    with pytest.raises(KeyError), timeline():
        squares[0] @ squares[0]
        raise KeyError
    with timeline() as result:
        pass
    assert (result.busy, result.span, result.overlap) == ({}, 0, 0)


def test_bad_arguments_are_refused_before_the_block(tmp_path):
    for rate in (0, -1, math.nan, "fast"):
        with pytest.raises(ValueError, match="peer_bandwidth is"):
            timeline(peer_bandwidth=rate).__enter__()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        timeline(trace=tmp_path / "missing" / "trace.json").__enter__()
    with timeline(), pytest.raises(RuntimeError, match="cannot nest"):
        timeline().__enter__()
