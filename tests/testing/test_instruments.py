"""traffic, check_streams and faulty_pair, on both kinds of virtual device."""

import pytest
import torch

from pydevsync.testing import check_streams, faulty_pair, traffic
from support.commands import run_python

pytestmark = [pytest.mark.virtual, pytest.mark.both_kinds]


def test_traffic_counts_copies_and_host_waits(devices):
    x = torch.ones(8, device=devices[0])
    with traffic() as moved:
        y = x.to(devices[1]) * 2
    assert (moved.copies, moved.bytes, moved.direct_copies, moved.host_waits) == (1, 32, 1, 0)
    with traffic() as moved:
        y.sum().item()
        y.nonzero()
        y.cpu()
    assert (moved.copies, moved.host_waits) == (1, 3)
    assert repr(moved) == "Traffic(copies=1, bytes=32, direct_copies=0, host_waits=3, waits=0)"


def use_on_a_side_stream(device, *, record=True):
    side = torch.Stream(device)
    x = torch.ones(8, device=device)
    side.wait_stream(torch.accelerator.current_stream(device))
    with side:
        x.sum()
    if record:
        x.record_stream(side)


def test_the_checker_sees_a_missing_wait_and_an_early_free(devices):
    with check_streams():
        use_on_a_side_stream(devices[0])
    with pytest.raises(AssertionError, match="may still be writing"), check_streams(drop_wait=0):
        use_on_a_side_stream(devices[0])
    with pytest.raises(AssertionError, match="was freed while"), check_streams():
        use_on_a_side_stream(devices[0], record=False)


def test_the_checker_watches_pinned_memory(devices):
    with check_streams():
        host = torch.ones(8, device=devices[0]).to("cpu", non_blocking=True)
        assert host.isnan().all()
        torch.accelerator.current_stream(0).synchronize()
        assert host.sum() == 8
    with pytest.raises(AssertionError, match="changed before its upload"), check_streams():
        host.to(devices[1], non_blocking=True)
        host.zero_()


def test_an_inner_check_does_not_end_the_outer_one(devices):
    with pytest.raises(AssertionError, match="was freed while"), check_streams():
        with pytest.raises(RuntimeError, match="cannot nest"), check_streams():
            pass
        use_on_a_side_stream(devices[0], record=False)


def test_a_faulty_pair_spoils_one_direction_inside_the_block(devices):
    first, second = devices[:2]
    x = torch.ones(4, device=first)
    with faulty_pair(str(first), 1, "zeros"):
        with faulty_pair(first, second, "first time"):
            assert [x.to(second).sum().item() for _ in range(2)] == [0, 4]
        assert x.to(second).sum() == 0
        assert x.cpu().to(second).to(first).sum() == 4
    assert x.to(second).sum() == 4


@pytest.mark.parametrize(
    ("source", "target", "fault", "message"),
    [
        ("cpu", 1, "zeros", "two different virtual devices"),
        (1, 1, "zeros", "two different virtual devices"),
        (0, 99, "zeros", "no such device"),
        (0, 1, "smoke", "must be one of"),
    ],
)
def test_a_bad_pair_or_fault_is_refused(source, target, fault, message):
    with pytest.raises(ValueError, match=message), faulty_pair(source, target, fault):
        pass


def test_an_instrument_without_devices_raises_rather_than_sees_nothing():
    code = """
        import pytest
        from pydevsync.testing import check_streams, faulty_pair, timeline, traffic
        for instrument in (traffic(), check_streams(), timeline(), faulty_pair(0, 1, "zeros")):
            with pytest.raises(RuntimeError, match="has no virtual devices"), instrument:
                pass
    """
    done = run_python(code, PYDEVSYNC_VIRTUAL_GPUS="")
    assert done.returncode == 0, done.stderr
