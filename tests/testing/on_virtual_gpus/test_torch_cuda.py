"""torch.cuda answers as it does with four real GPUs of 1 GiB."""

import copy
import io
import pickle
import time

import pytest
import torch
import torch.cuda.comm
import torch.nn.functional as F

import pydevsync
from pydevsync.testing import check_streams, faulty_pair

pytestmark = pytest.mark.virtual_gpus
GIB = 1 << 30


def test_the_count_and_the_properties():
    assert torch.cuda.is_available() and torch.backends.cuda.is_built()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 4
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.get_device_name(3) == "Virtual GPU"
    assert torch.cuda.get_device_capability() == (8, 0) and torch.cuda.is_bf16_supported()
    properties = [torch.cuda.get_device_properties(index) for index in range(4)]
    assert {each.total_memory for each in properties} == {GIB}
    assert len({each.uuid for each in properties}) == 4


def test_a_fifth_device_does_not_exist():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1).to("cuda:4")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(4)
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_properties(4)
    assert torch.cuda.current_device() == 0


def test_the_current_device():
    with torch.cuda.device(2):
        assert torch.cuda.current_device() == 2
        assert torch.ones(1).cuda().device == torch.ones(1, device="cuda").device
        assert torch.ones(1).cuda().get_device() == 2
    assert torch.ones(1).cuda().get_device() == 0


def test_peer_access_follows_a_planted_fault():
    assert torch.cuda.can_device_access_peer(0, 1)
    with faulty_pair(0, 1, "no peer access"):
        assert not torch.cuda.can_device_access_peer(0, 1)


def test_streams():
    default = torch.cuda.current_stream(1)
    side = torch.cuda.Stream(device=1, priority=-1)
    assert default == torch.cuda.default_stream(1) != side
    assert (default.cuda_stream, side.priority, side.device.index) == (0, -1, 1)
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        assert torch.cuda.current_device() == 1
    assert (torch.cuda.current_stream(1), torch.cuda.current_device()) == (default, 0)
    assert torch.cuda.ExternalStream(side.cuda_stream, device=1) == side
    assert side.query()


def test_the_checker_follows_cudas_streams_and_events():
    def use_on_a_side_stream():
        side = torch.cuda.Stream()
        x = torch.ones(8, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        torch.cuda.synchronize()

    with check_streams():
        use_on_a_side_stream()
    with pytest.raises(AssertionError, match="may still be writing"), check_streams(drop_wait=0):
        use_on_a_side_stream()


def test_events_tell_the_time_between_them():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    time.sleep(0.02)
    end.record()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) >= 20
    untimed = torch.cuda.current_stream().record_event()
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        start.elapsed_time(untimed)


DRAWS = {
    "rand": lambda device: torch.rand(50, device=device),
    "randperm": lambda device: torch.randperm(50, device=device),
    "dropout": lambda device: F.dropout(torch.ones(50, device=device)),
    "multinomial": lambda device: torch.ones(50, device=device).multinomial(9),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_device_has_its_own_random_state(name):
    def draw(device):
        return DRAWS[name](device).tolist()

    torch.manual_seed(3)
    cpu_state = torch.get_rng_state()
    first = draw(0)
    state = torch.cuda.get_rng_state(0)
    second = draw(0)
    assert draw(1) == first != second
    torch.cuda.set_rng_state(state, 2)
    assert draw(2) == second
    assert state.shape == (16,) and torch.equal(torch.get_rng_state(), cpu_state)
    assert draw("cpu") != first


def test_a_generator_must_be_of_the_device():
    torch.cuda.manual_seed(5)
    generator = torch.Generator("cuda").manual_seed(5)
    own = torch.randn(4, device="cuda", generator=generator)
    assert torch.equal(own, torch.randn(4, device="cuda"))
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but"):
        torch.randn(4, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but"):
        torch.randn(4, generator=generator)


def test_a_checkpoint_repeats_the_dropout_mask():
    x = torch.ones(100, device="cuda:1", requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y) and set(y.tolist()) == {0, 2}


def test_memory_statistics():
    before = torch.cuda.memory_allocated(3)
    torch.cuda.reset_peak_memory_stats(3)
    kept = torch.empty(1, device="cuda:3")
    torch.empty(1 << 20, device="cuda:3")
    assert torch.cuda.memory_allocated(3) == torch.cuda.memory_reserved(3) == before + 512
    assert torch.cuda.max_memory_allocated(3) == before + 512 + (4 << 20)
    assert torch.cuda.mem_get_info(kept.device) == (GIB - before - 512, GIB)
    assert "Allocated memory" in torch.cuda.memory_summary(3)


def test_running_out_of_memory():
    most = torch.empty(GIB - (8 << 20), dtype=torch.uint8, device="cuda:3")
    column = torch.ones(2048, 1, device="cuda:3")
    before = torch.cuda.memory_allocated(3)
    for too_much in (most.clone, lambda: column @ column.T, lambda: column.repeat(1, 2048)):
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*GPU 3"):
            too_much()
    assert torch.cuda.memory_allocated(3) == before
    del most, too_much
    assert (column @ column.T).sum() == 2048**2


def test_a_memory_fraction_lowers_the_limit():
    torch.cuda.set_per_process_memory_fraction(0.25, 3)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB // 2, dtype=torch.uint8, device="cuda:3")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 3)


def test_autocast_and_the_gradient_scaler():
    model = torch.nn.Linear(4, 3).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**18)
    weights = []
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            logits = model(torch.ones(2, 4, device="cuda"))
            loss = F.cross_entropy(logits, torch.tensor([0, 0]).cuda())
        scaler.scale(loss).backward()
        weights.append(model.weight.tolist())
        scaler.step(optimizer)
        scaler.update()
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    # The first step overflows, and is skipped.
    assert weights[0] == weights[1] != weights[-1] and scaler.get_scale() < 2.0**18


def test_saving_and_loading_keep_the_device():
    x = torch.arange(6.0, device="cuda:2")
    file = io.BytesIO()
    torch.save(x[2:], file)
    file.seek(0)
    for loaded in (torch.load(file), pickle.loads(pickle.dumps(x[2:])), copy.deepcopy(x[2:])):
        assert (loaded.device, loaded.tolist()) == (x.device, [2, 3, 4, 5])


def test_a_storage_can_be_freed_and_allocated_again():
    x = torch.ones(1 << 18, device="cuda:3")
    before = torch.cuda.memory_allocated(3)
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated(3) == before - x.nbytes
    with pytest.raises(RuntimeError, match="not allocated"):
        x.sum()
    x.untyped_storage().resize_(x.nbytes)
    assert x.fill_(2).sum() == 2 << 18


def test_pinned_memory():
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True, True]
    assert not torch.ones(2).is_pinned()


def test_comm():
    x = torch.arange(12.0).view(6, 2).cuda()
    pieces = torch.cuda.comm.scatter(x, [1, 2], chunk_sizes=[4, 2])
    assert [(piece.get_device(), len(piece)) for piece in pieces] == [(1, 4), (2, 2)]
    assert torch.equal(torch.cuda.comm.gather(pieces, destination=0), x)
    copies = torch.cuda.comm.broadcast_coalesced([x, x.long(), x], [0, 3])[1]
    assert [(each.get_device(), each.tolist()) for each in copies] == [(3, x.tolist())] * 3
    assert torch.equal(torch.cuda.comm.reduce_add(torch.cuda.comm.broadcast(x, [0, 1, 2])), 3 * x)


def test_torchs_data_parallel_works_and_has_its_known_fault():
    class ReadsItsParameters(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))

    x = torch.randn(7, 4)
    model = torch.nn.Linear(4, 3)
    (expected,) = torch.autograd.grad(model.double()(x.double()).square().sum(), model.weight)
    torch.nn.DataParallel(model.float().cuda())(x).square().sum().backward()
    torch.testing.assert_close(model.weight.grad.cpu(), expected.float())
    with pytest.raises(StopIteration, match="Caught StopIteration in replica 0 on device 0"):
        torch.nn.DataParallel(ReadsItsParameters(4, 3).cuda())(x)


@pytest.mark.filterwarnings("ignore:.*(deprecated|no longer recommended)")
@pytest.mark.parametrize("repaired", [False, True])
def test_the_old_tensor_types(repaired):
    if repaired:
        pydevsync.install()
    try:
        with torch.cuda.device(2):
            values = torch.cuda.LongTensor([1, 2])
        assert (values.device.index, values.dtype, values.tolist()) == (2, torch.int64, [1, 2])
        assert isinstance(values, torch.cuda.LongTensor)
        assert torch.cuda.HalfTensor(2, 3, device=1).device.index == 1
        assert torch.ones(1).type(torch.cuda.DoubleTensor).type() == "torch.cuda.DoubleTensor"
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")
        pydevsync.uninstall()
    assert torch.ones(1).type() == "torch.FloatTensor"
