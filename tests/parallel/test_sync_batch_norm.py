"""SyncBatchNorm in DataParallel is the batch norm of the whole batch."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pydevsync
from pydevsync import DataParallel, DeviceWarning
from pydevsync.testing import check_streams, traffic
from support.numerics import assert_near

pytestmark = pytest.mark.filterwarnings("error:DataParallel")


class Net(nn.Module):
    """Two blocks with batch norm, which ``run`` calls as it likes."""

    def __init__(self, run=lambda net, x: net.second(net.first(x)), **options):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, **options), nn.Tanh())
        self.second = nn.Sequential(nn.BatchNorm2d(3, **options), nn.ReLU(inplace=True))
        self.run = run
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        return self.run(self, x)


def converted(model, device):
    return nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).to(device)


def images(rows):
    """The rows differ in their means, so that a chunk's statistics are far from the batch's."""
    return torch.randn(rows, 3, 2, 3) + torch.arange(rows).view(-1, 1, 1, 1) / 2


def one_call(model, x):
    output = model(x)
    if output.requires_grad:
        (output * torch.linspace(-1, 2, output.numel()).view(output.shape).to(x)).sum().backward()
    return output


def assert_like_one_device(model, devices, *, rows=(7, 8), program=one_call, wrap=DataParallel):
    """Compare outputs, all gradients and the running statistics with float64 on the CPU."""
    wrapped = wrap(converted(model, devices[0]), devices)
    reference = copy.deepcopy(model).double()
    for count in rows:
        x = images(count)
        ours = x.clone().to(devices[0]).requires_grad_()
        exact = x.double().requires_grad_()
        assert_near(program(wrapped, ours), program(reference, exact), slack=50)
        pairs = [(ours, exact), *zip(wrapped.parameters(), reference.parameters(), strict=True)]
        for actual, expected in pairs:
            assert (actual.grad is None) == (expected.grad is None)
            if actual.grad is not None:
                assert_near(actual.grad, expected.grad, slack=100, floor=1)
        for actual, expected in zip(wrapped.buffers(), reference.buffers(), strict=True):
            assert_near(actual.float(), expected, slack=10)
    return wrapped


OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.5}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_outputs_gradients_and_running_statistics(devices, options):
    # Uneven chunks, fewer chunks than devices, a single chunk, and even ones.
    assert_like_one_device(Net(**options), devices[:4], rows=(7, 3, 1, 8))


def test_replicas_that_share_a_device():
    assert_like_one_device(Net(), ["cpu"] * 3)


@pytest.mark.parametrize("tracks", [False, True])
def test_evaluation(devices, tracks):
    assert_like_one_device(Net(track_running_stats=tracks).eval(), devices[:3])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_are_updated_without_gradients(devices, mode):
    assert_like_one_device(Net(), devices[:3], program=mode()(one_call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_layer_cast", [False, True])
def test_sixteen_bits_and_channels_last(devices, dtype, is_layer_cast):
    layer = nn.SyncBatchNorm(3, dtype=dtype if is_layer_cast else None).to(devices[0])
    reference = nn.BatchNorm2d(3).double()
    x = (images(7) * 300).to(dtype, memory_format=torch.channels_last)  # its squares overflow
    ours = x.to(devices[0]).requires_grad_()
    exact = x.double().requires_grad_()
    weights = (torch.randn(x.shape) * 100).to(dtype)

    output = DataParallel(layer, devices[:3])(ours)
    expected = reference(exact)
    output.backward(weights.to(devices[0]))
    expected.backward(weights.double())

    assert output.dtype == dtype
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_near(output, expected)
    assert_near(layer.running_mean, reference.running_mean)
    error = (ours.grad.cpu().double() - exact.grad).abs().max()
    assert error < 2 * torch.finfo(dtype).eps * exact.grad.abs().max()


def test_a_large_mean_costs_no_digits(devices):
    x = torch.randn(9, 3, dtype=torch.float64) + 1e7
    layer = nn.SyncBatchNorm(3, momentum=1.0).double().to(devices[0])
    DataParallel(layer, devices[:3], check=False)(x)
    torch.testing.assert_close(layer.running_var.cpu(), x.var(0), rtol=1e-7, atol=0)


def test_one_value_for_each_chunk_is_enough(devices):
    x = torch.randn(4, 3)
    output = DataParallel(nn.SyncBatchNorm(3).to(devices[0]), devices[:4])(x)
    assert_near(output, nn.BatchNorm1d(3).double()(x.double()), slack=10)


# Each of these programs calls a model and runs backward passes, as one_call does.


def twice_backward(model, x):
    output = model(x)
    output.square().sum().backward(retain_graph=True)
    output[0].sum().backward()
    return output


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def two_calls(model, x):
    output = model(x) * model(x.flip(0).cos())
    output.sum().backward()
    return output


def in_checkpoint(function, x):
    return checkpoint(function, x, use_reentrant=False)


# The ways in which a net calls its two blocks.
RUNS = {
    "plain": lambda net, x: net.second(net.first(x)),
    "one layer twice": lambda net, x: net.first(net.first(x)),
    "a checkpoint for each": lambda net, x: in_checkpoint(net.second, in_checkpoint(net.first, x)),
    "one layer twice in a checkpoint": lambda net, x: in_checkpoint(
        lambda x: net.first(net.first(x)), x
    ),
    "nested checkpoints": lambda net, x: in_checkpoint(
        lambda x: in_checkpoint(net.first, x).sin(), x
    ),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("program", [one_call, twice_backward, gradient_penalty, two_calls])
def test_checkpoints_and_further_backward_passes(devices, run, program):
    # A checkpoint updates the running statistics again, as in torch. Autograd's threads recompute
    # two calls in either order, which only a cumulative average does not show.
    net = Net(RUNS[run], momentum=None if program is two_calls else 0.1)
    assert_like_one_device(net, devices[:3], rows=(7, 7, 1), program=program)


def test_the_model_itself_may_run_between_a_checkpoint_and_its_backward(devices):
    def program(model, x):
        output = model(x) * getattr(model, "module", model)(x[:2].cos()).sum(0)
        output.sum().backward()
        return output

    assert_like_one_device(
        Net(RUNS["a checkpoint for each"], momentum=None), devices[:3], rows=[6], program=program
    )


def test_a_chunk_that_a_checkpoint_cannot_place_gives_nan(devices):
    wrapped = DataParallel(converted(Net(RUNS["a checkpoint for each"]), devices[0]), devices[:2])
    x = images(4)
    (wrapped(x) * wrapped(torch.cat([x[:2], images(2)]))).sum().backward()
    assert wrapped.module.first[0].weight.grad.isnan().all()


def test_a_reentrant_checkpoint_warns(devices):
    net = Net(lambda net, x: checkpoint(net.first, x, use_reentrant=True))
    wrapped = DataParallel(converted(net, devices[0]), devices[:2])
    x = images(4).requires_grad_()
    exact = x.detach().double().requires_grad_()
    with pytest.warns(DeviceWarning, match="use_reentrant=False"):
        wrapped(x).square().sum().backward()
    torch.cat([net.double().first(chunk) for chunk in exact.chunk(2)]).square().sum().backward()
    assert_near(x.grad, exact.grad, slack=100)


def test_a_block_without_gradients_is_no_checkpoint(devices):
    net = Net(lambda net, x: net.first(x) + torch.no_grad()(net.second)(x))
    assert_like_one_device(net, devices[:3])


def test_where_replicas_would_run_in_turn_one_device_takes_the_batch(devices):
    def program(model, x):
        return one_call(lambda x: in_checkpoint(model, x), x)

    with pytest.warns(DeviceWarning, match="whole batch runs on the first device"):
        assert_like_one_device(Net(), devices[:3], program=program)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("chosen", [slice(0, 3), slice(3, 6)], ids=str)
def test_rows_that_are_routed_past_a_layer(devices, skips, chosen):
    def route(net, x):
        is_chosen = x[:, 0, 0, 0] > 50
        output = x.clone()
        if is_chosen.any() or not skips:
            output[is_chosen] = net.first(x[is_chosen] - 100)
        return net.second(output)

    def program(model, x):
        offsets = torch.zeros(6, 1, 1, 1)
        offsets[chosen] = 100
        return one_call(model, x + offsets.to(x))

    def wrap(model, devices):
        return DataParallel(model, devices, check=False)

    assert_like_one_device(Net(route), devices[:3], rows=[6], program=program, wrap=wrap)


def test_layers_in_different_orders_raise(devices):
    def run(net, x):
        return net.first(net.second(x)) if len(x) == 2 else net.second(net.first(x))

    wrapped = DataParallel(converted(Net(run), devices[0]), devices[:2], check=False)
    with pytest.raises(RuntimeError, match="in different orders"):
        wrapped(images(5))


@pytest.mark.parametrize("failing", [0, 1, 2])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_replica_that_raises_leaves_nobody_waiting(devices, failing, error):
    def run(net, x):
        if x[0, 0, 0, 0] == 99:
            raise error
        return net.second(x)

    wrapped = DataParallel(converted(Net(run), devices[0]), devices[:3], check=False)
    x = images(3)
    x[failing] = 99
    raised = []

    def call():
        with pytest.raises(error) as caught:
            wrapped(x)
        raised.append(caught.type)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(60)
    assert raised == [error]
    assert wrapped.module.second[0].num_batches_tracked == 0
    assert_near(wrapped(x / 100), Net().double().second(x.double() / 100), slack=10)


def test_a_replica_that_cannot_start_leaves_nobody_waiting(devices, monkeypatch):
    def refuse(index):
        raise RuntimeError("the device is lost")

    wrapped = DataParallel(converted(Net(), devices[0]), devices[:2], check=False)
    monkeypatch.setattr(torch.accelerator, "set_device_index", refuse)
    with pytest.raises(RuntimeError, match="the device is lost"):
        wrapped(images(4))


def test_what_torch_refuses_is_refused(devices):
    net = Net(lambda net, x: net.second(x[x.flatten(1)[:, 0] > 0]))
    wrapped = DataParallel(converted(net, devices[0]), devices[:2], check=False)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        wrapped(torch.tensor([[1.0] * 3, [-1.0] * 3]))
    with pytest.raises(RuntimeError, match="should contain"):
        wrapped(torch.ones(4, 1))


class WithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Replaced(nn.SyncBatchNorm):
    def forward(self, x):
        return nn.functional.batch_norm(x, None, None, training=True)


def test_a_subclass_is_synchronized_if_it_calls_torchs_forward(devices):
    x = images(6)
    output = DataParallel(WithActivation(3).to(devices[0]), devices[:2])(x)
    assert_near(output, nn.BatchNorm2d(3).double()(x.double()).tanh(), slack=10)
    with pytest.warns(DeviceWarning, match="replaced its forward"):
        DataParallel(Replaced(3).to(devices[0]), devices[:2])(x)


def test_plain_batch_norm_says_how_to_convert(devices):
    with pytest.warns(DeviceWarning, match="convert_sync_batchnorm"):
        DataParallel(Net().to(devices[0]), devices[:2])(images(6))


def test_under_torchs_name(devices):
    pydevsync.install()
    try:
        assert_like_one_device(Net(), devices[:3], wrap=nn.DataParallel)
    finally:
        pydevsync.uninstall()
    assert_like_one_device(Net(), devices[:3])


def test_the_layer_stays_as_it_was_and_verify_agrees(devices):
    layer = nn.SyncBatchNorm(3).to(devices[0])
    attributes = set(vars(layer))
    wrapped = DataParallel(layer, devices[:3])
    wrapped(images(6))
    assert wrapped.verify(images(6)).ok
    assert set(vars(layer)) == attributes
    assert b"pydevsync" not in pickle.dumps(layer.cpu())


@pytest.mark.virtual
def test_the_streams_are_ordered_and_the_host_does_not_wait(devices):
    net = Net(RUNS["one layer twice in a checkpoint"], momentum=None)
    wrapped = DataParallel(converted(net, devices[0]), devices[:3], check=False)
    x = images(6).to(devices[0])
    wrapped(x).sum().backward()
    with check_streams(), traffic() as moved:
        wrapped(x).sum().backward()
    assert moved.host_waits == 0


@pytest.mark.virtual
def test_a_layer_that_runs_on_a_stream_of_the_models_own_has_no_race(devices):
    """One thread merges the statistics of all, and does not have the others' streams current."""

    def run_on_side_stream(net, x):
        main_stream = torch.accelerator.current_stream()
        side_stream = torch.Stream(x.device)
        output = torch.empty_like(x)
        side_stream.wait_stream(main_stream)
        with side_stream:
            output.copy_(net.second(x))
        main_stream.wait_stream(side_stream)
        return output

    net = Net(run_on_side_stream)
    wrapped = DataParallel(converted(net, devices[0]), devices[:3], check=False)
    x = images(6)
    with torch.no_grad():
        wrapped(x)
        with check_streams():
            output = wrapped(x)
    assert_near(output, net.double().second(x.double()), slack=10)


def test_after_a_step_a_layer_under_a_tracer_still_updates_its_statistics():
    """The trial runs under a tracer too, and there the layer leaves its statistics alone."""
    layer = nn.SyncBatchNorm(3, momentum=1.0)
    DataParallel(layer, ["cpu"] * 2)(images(4))
    x = images(6)
    with FlopCounterMode(display=False):
        layer(x)
    assert layer.num_batches_tracked == 2
    assert_near(layer.running_mean, x.double().mean(dim=(0, 2, 3)), slack=10)
