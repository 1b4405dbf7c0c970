"""pydevsync.comm keeps the behaviour of torch.cuda.comm."""

import pytest
import torch

from pydevsync import comm
from support.numerics import assert_same


def test_broadcast(devices):
    x = torch.randn(3, dtype=torch.complex64).to(devices[0])
    copies = comm.broadcast(x, [d.index for d in devices[:3]])
    assert type(copies) is tuple
    assert copies[0] is x
    assert [copy.device for copy in copies] == devices[:3]
    out = [torch.empty_like(x, device=device) for device in devices[1:3]]
    assert comm.broadcast(x, out=out)[1] is out[1]
    assert_same([*copies, *out], [x] * 5)
    first, second = comm.broadcast_coalesced([x, x.real.long()], devices[:2])
    assert first[0] is x
    assert second[1].device == devices[1]
    assert_same(second, first)


def test_reduce_add(devices):
    inputs = [torch.ones(2, device=device) for device in devices[:3]]
    assert comm.reduce_add(inputs[:1]) is inputs[0]
    assert comm.reduce_add(inputs).device == devices[0]
    sums = comm.reduce_add_coalesced([[each, each.long()] for each in inputs], devices[2].index)
    assert type(sums) is tuple
    assert sums[0].device == devices[2]
    assert_same(sums, (torch.full((2,), 3.0), torch.full((2,), 3)))


@pytest.mark.parametrize(("rows", "sizes"), [(5, [2, 2, 1]), (9, [3, 3, 3]), (8, [2] * 4)])
def test_scatter_follows_chunk(devices, rows, sizes):
    x = torch.randn(rows, 2).to(devices[0])
    chunks = comm.scatter(x, devices[:4])
    assert [len(chunk) for chunk in chunks] == sizes
    assert chunks[0].data_ptr() == x.data_ptr()
    assert_same(comm.gather(chunks, destination="cpu"), x)


def test_sizes_streams_and_out(devices):
    x = torch.randn(2, 5, dtype=torch.complex64)
    streams = [None, torch.Stream(devices[1])]
    chunks = comm.scatter(x, devices[:2], [1, 4], -1, streams)
    streams[1].synchronize()
    out = [torch.empty_like(chunk) for chunk in chunks]
    assert_same(comm.scatter(x, dim=1, out=out), x.split([1, 4], 1))
    whole = torch.empty_like(x)
    assert comm.gather(chunks, 1, out=whole) is whole
    with pytest.warns(FutureWarning):
        assert_same([whole, comm.gather(out, 1, -1)], [x, x])


@pytest.mark.parametrize(
    ("error", "bad_call"),
    [
        (RuntimeError, lambda x: comm.broadcast(x)),
        (RuntimeError, lambda x: comm.broadcast(x, [0], out=[x])),
        (RuntimeError, lambda x: comm.broadcast(x, out=[x[:2]])),
        (RuntimeError, lambda x: comm.scatter(x)),
        (RuntimeError, lambda x: comm.scatter(x, [0], out=[x])),
        (RuntimeError, lambda x: comm.scatter(x, chunk_sizes=[4], out=[x])),
        (RuntimeError, lambda x: comm.scatter(x, [0, 0], [1, 1])),
        (RuntimeError, lambda x: comm.scatter(x, [0, 0], [4])),
        (RuntimeError, lambda x: comm.scatter(x, ["cpu"], streams=[torch.Stream(x.device)])),
        (RuntimeError, lambda x: comm.gather([x], destination=0, out=x)),
        (RuntimeError, lambda x: comm.gather([x, x.view(2, 2)])),
        (RuntimeError, lambda x: comm.reduce_add([x, x], "cpu")),
        (AssertionError, lambda x: comm.reduce_add([x, x.cpu()])),
        (ValueError, lambda x: comm.reduce_add([x, x[:2]])),
    ],
)
def test_errors_have_torchs_types(devices, error, bad_call):
    with pytest.raises(error):
        bad_call(torch.ones(4, device=devices[0]))
