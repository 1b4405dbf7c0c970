"""An unchanged weight stays on its devices, every change is seen, and copies are freed."""

import contextlib
import copy
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pydevsync
from pydevsync import DataParallel
from pydevsync._parallel import resident
from pydevsync.testing import check_streams, traffic
from support.models import gradients
from support.numerics import assert_near

pytestmark = pytest.mark.filterwarnings("error:DataParallel")
WIDTH = 64
WEIGHT_BYTES = WIDTH * WIDTH * 4


class Net(nn.Module):
    """A frozen layer and a trained head. It refers to itself, as a model with hooks does.

    Args:
        reentrant: The form of the checkpoint around the layers, or None for no checkpoint.
        write: A function that gets the net and its input at the end of forward.
    """

    def __init__(self, *, reentrant=None, write=lambda net, x: None):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.head = nn.Linear(WIDTH, 2)
        self.register_buffer("shift", torch.zeros(WIDTH))
        self.reentrant = reentrant
        self.write = write
        self.run = self.layers

    def layers(self, x):
        return self.head(self.body(x + self.shift).tanh())

    def forward(self, x):
        output = self.run(x) if self.reentrant is None else self.recomputed(x)
        self.write(self, x)
        return output

    def recomputed(self, x):
        return checkpoint(self.run, x.clone().requires_grad_(), use_reentrant=self.reentrant)


def inputs(device, rows=6):
    return torch.randn(rows, WIDTH).to(device)


def assert_step_is_right(wrapped, x):
    reference = copy.deepcopy(wrapped.module).cpu().double()
    reference.write = lambda net, x: None
    reference.zero_grad()
    wrapped.zero_grad()
    expected = reference(x.cpu().double())
    output = wrapped(x)
    expected.square().sum().backward()
    output.square().sum().backward()
    assert_near(output, expected, slack=5)
    assert_same_gradients(wrapped, reference)


def assert_same_gradients(model, reference):
    for actual, expected in zip(gradients(model), gradients(reference), strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None:
            assert_near(actual, expected, slack=10)


def traffic_of_step(wrapped, x):
    with traffic() as moved:
        output = wrapped(x)
        if output.requires_grad:
            output.sum().backward()
    return moved


def allocated(device):
    return torch.accelerator.memory_allocated(device)


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.virtual
@pytest.mark.parametrize("kernels", ["cpu", "emulated"])
def test_a_frozen_weight_is_sent_once_whatever_the_mode(request, devices, kernels):
    if kernels == "emulated":
        request.getfixturevalue("emulated")
    wrapped = DataParallel(Net().to(devices[0]), devices[:3], check=False)
    optimizer = torch.optim.SGD(wrapped.module.head.parameters(), 0.1)
    x = inputs(devices[0])
    with torch.inference_mode():
        assert traffic_of_step(wrapped, x).bytes > 2 * WEIGHT_BYTES

    for mode in (torch.enable_grad, torch.no_grad, torch.enable_grad, torch.inference_mode):
        wrapped.train(mode is torch.enable_grad)
        with mode(), check_streams():
            moved = traffic_of_step(wrapped, x)
        optimizer.step()
        assert moved.bytes < WEIGHT_BYTES / 2
        assert moved.host_waits == 1
    assert_step_is_right(wrapped, x)


@pytest.mark.virtual
def test_a_short_batch_or_a_rebuilt_replica_does_not_lose_the_copies(devices):
    wrapped = DataParallel(Net().to(devices[0]), devices[:4], check=False)
    wrapped(inputs(devices[0], rows=8))
    for rows in (2, 8, 1, 8):
        wrapped.module.note = [rows]
        assert traffic_of_step(wrapped, inputs(devices[0], rows)).bytes < WEIGHT_BYTES / 2

    wrapped.module.body.weight.data.neg_()
    assert_step_is_right(wrapped, inputs(devices[0], rows=2))
    assert_step_is_right(wrapped, inputs(devices[0], rows=8))


def swap_two_values(weight):
    weight.data[0, :2] = weight.data[0, :2].flip(0)


CHANGES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data.mul_(2),
    "signs": lambda weight: weight.data.neg_(),
    "a swap": swap_two_values,
    "new data": lambda weight: setattr(weight, "data", weight.data.roll(1)),
    "a transposed view": lambda weight: setattr(weight, "data", weight.data.T),
    "the storage": lambda weight: weight.untyped_storage().fill_(0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_trained", [False, True])
def test_every_write_is_seen(devices, change, is_trained):
    net = Net().to(devices[0])
    net.body.requires_grad_(is_trained)
    wrapped = DataParallel(net, devices[:3], check=False)
    for _ in range(3):
        assert_step_is_right(wrapped, inputs(devices[0]))
        assert_step_is_right(wrapped, inputs(devices[0]))
        CHANGES[change](net.body.weight)


def test_writes_through_numpy_and_a_fused_optimizer_are_seen():
    net = Net()
    optimizer = torch.optim.Adam(net.head.parameters(), 0.1, fused=True)
    wrapped = DataParallel(net, ["cpu"] * 3, check=False)
    for step in range(4):
        assert_step_is_right(wrapped, inputs("cpu"))
        optimizer.step()
        if step % 2 == 1:
            net.body.weight.numpy()[5, 7] += 1


@pytest.mark.virtual
def test_a_channels_last_weight_stays_and_its_change_is_seen(devices):
    layer = nn.Conv2d(16, 16, 4).to(devices[0], memory_format=torch.channels_last)
    wrapped = DataParallel(layer.requires_grad_(False), devices[:2], check=False)
    x = torch.randn(2, 16, 4, 4).to(devices[0])
    wrapped(x)
    assert traffic_of_step(wrapped, x).bytes < WEIGHT_BYTES / 2
    layer.weight.data[3, 2, 1, 0] = 9
    assert_near(wrapped(x), copy.deepcopy(layer).cpu().double()(x.cpu().double()), slack=5)


@pytest.mark.virtual
def test_the_host_does_not_wait_if_that_would_save_little(devices):
    net = Net().requires_grad_().to(devices[0])
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    wrapped = DataParallel(net, devices[:2], check=False)
    x = inputs(devices[0])
    traffic_of_step(wrapped, x)
    optimizer.step()
    assert traffic_of_step(wrapped, x).host_waits == 0


@pytest.mark.virtual
def test_weights_that_always_change_are_seldom_compared_and_stay_once_they_stop(devices):
    net = Net().to(devices[0])
    wrapped = DataParallel(net, devices[:2], check=False)
    x = inputs(devices[0])
    waits = []
    for _ in range(3 * resident.PATIENCE):
        net.body.weight.data.mul_(0.99)
        waits.append(traffic_of_step(wrapped, x).host_waits)
    assert sum(waits[-resident.PATIENCE :]) == 1
    assert_step_is_right(wrapped, x)
    sent = [traffic_of_step(wrapped, x).bytes for _ in range(resident.PATIENCE + 1)]
    assert max(sent[-2:]) < WEIGHT_BYTES / 2


@pytest.mark.virtual
def test_nothing_is_read_under_a_tracer(devices):
    wrapped = DataParallel(Net().to(devices[0]), devices[:2], check=False)
    x = inputs(devices[0])
    wrapped(x)
    with FlopCounterMode(display=False):
        assert traffic_of_step(wrapped, x).host_waits == 0
    assert_step_is_right(wrapped, x)


@pytest.mark.virtual
def test_a_step_on_other_streams_gets_copies_of_its_own(devices):
    wrapped = DataParallel(Net().to(devices[0]), devices[:2], check=False)
    x = inputs(devices[0])
    wrapped(x)
    with check_streams(), torch.no_grad():
        for _ in range(2):
            wrapped.module.body.weight.add_(1)
            wrapped(x)
            with torch.Stream(devices[1]):
                # The allocator would take back a kept copy in the order of the stream that made it.
                assert traffic_of_step(wrapped, x).bytes > WEIGHT_BYTES


@contextlib.contextmanager
def after_forward(action):
    """Call ``action`` with each replica but the model, and leave the model's structure as it is."""
    forward = Net.forward

    def forward_and_action(net, x):
        output = forward(net, x)
        if getattr(net, "_is_replica", False):
            action(net)
        return output

    with mock.patch.object(Net, "forward", forward_and_action):
        yield


REPLICA_WRITES = {
    "a buffer": lambda net: net.shift.add_(1),
    "data": lambda net: net.body.weight.data.mul_(2),
    "a trained weight": lambda net: net.head.bias.data.add_(1),
    "new data": lambda net: setattr(net.shift, "data", net.shift + 1),
    "another shape": lambda net: setattr(net.shift, "data", net.shift.view(WIDTH, 1)),
    "another dtype": lambda net: setattr(net.shift, "data", net.shift.int()),
    "a transposed view": lambda net: setattr(net.body.weight, "data", net.body.weight.data.T),
    "a cut graph": lambda net: net.head.weight.detach_(),
    "a hook": lambda net: net.head.weight.register_hook(lambda gradient: gradient * 2),
}


@pytest.mark.parametrize("write", REPLICA_WRITES)
def test_what_a_replica_does_to_its_copy_is_gone_at_the_next_step(devices, write):
    warnings.filterwarnings("ignore", "DataParallel: the model writes")
    net = Net().to(devices[0])
    wrapped = DataParallel(net, devices[:3], check=False)
    for _ in range(2):
        with after_forward(REPLICA_WRITES[write]):
            wrapped(inputs(devices[0]))
        assert_step_is_right(wrapped, inputs(devices[0]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_steps_run_on_the_same_tensors_with_new_values_versions_and_attributes(devices, mode):
    net = Net().to(devices[0])
    wrapped = DataParallel(net, devices[:2], check=False)
    identities = []
    seen = []

    def look(replica):
        bias = replica.head.bias
        identities.append(weakref.ref(bias))
        seen.append((bias[0].item(), bias._version, bias.tag, hasattr(bias, "left")))
        assert isinstance(bias, nn.Parameter)
        bias.left = True

    for step in range(3):
        nn.init.constant_(net.head.bias, step)
        net.head.bias.tag = step
        with after_forward(look), mode():
            output = wrapped(inputs(devices[0]))
        if output.requires_grad:
            output.sum().backward()
    assert identities[0]() is identities[2]() is not None
    values, versions, tags, leftovers = zip(*seen, strict=True)
    assert values == tags == (0, 1, 2)
    assert versions[0] < versions[1] < versions[2]
    assert not any(leftovers)


HOLDERS = {
    "the tensor": lambda bias: bias,
    "a view": lambda bias: bias[:1],
    "its data": lambda bias: bias.data,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_copy_that_something_holds_is_not_overwritten(devices, holder):
    net = Net().to(devices[0])
    wrapped = DataParallel(net, devices[:2], check=False)
    held = []
    for step in range(3):
        nn.init.constant_(net.head.bias, step)
        with after_forward(lambda replica: held.append(HOLDERS[holder](replica.head.bias))):
            wrapped(inputs(devices[0]))
    assert [tensor[0].item() for tensor in held] == [0, 1, 2]


def test_a_graph_keeps_the_values_that_it_has_saved(devices):
    reference = Net().requires_grad_().double()
    wrapped = DataParallel(Net().requires_grad_().to(devices[0]), devices[:3])
    x = inputs("cpu")
    reference(x.double()).square().sum().backward()

    loss = wrapped(x).square().sum()
    wrapped.module.head.weight.data.mul_(2)
    wrapped(x)
    wrapped.module.head.weight.data.div_(2)
    loss.backward()
    assert_same_gradients(wrapped, reference)


def test_parameters_that_are_swapped_for_others_get_their_gradients(devices):
    wrapped = DataParallel(Net().to(devices[0]), devices[:2], check=False)
    assert_step_is_right(wrapped, inputs(devices[0]))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        wrapped.module.head.to(devices[0])
        assert_step_is_right(wrapped, inputs(devices[0]))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_rows_that_max_norm_has_shrunk_in_one_replica_are_restored(devices):
    warnings.filterwarnings("ignore", "DataParallel: the model writes")
    table = nn.Embedding(WIDTH, WIDTH, max_norm=1.0).to(devices[0])
    table.register_forward_hook(lambda layer, args, output: output * 0 + layer.weight[-1].sum())
    wrapped = DataParallel(table, devices[:2], check=False)
    with torch.no_grad():
        wrapped(torch.tensor([0, WIDTH - 1]).to(devices[0]))
        first, second = wrapped(torch.tensor([0, 0]).to(devices[0]))
    assert torch.equal(first, second)


@pytest.mark.parametrize("count", [2, 3])
def test_a_write_through_data_that_begins_later_warns(devices, count):
    def write(net, x):
        if x.min() > 5:
            net.shift.data.add_(x.mean(0))

    wrapped = DataParallel(Net(write=write).to(devices[0]), devices[:count])
    for offset in (0, 0, 0, 20):
        wrapped(inputs(devices[0]) + offset)
    with pytest.warns(pydevsync.DeviceWarning, match=r"writes module\.shift in forward"):
        wrapped(inputs(devices[0]))


@pytest.mark.parametrize("count", [2, 3])
def test_a_write_that_all_replicas_make_alike_does_not_warn(devices, count):
    net = Net(write=lambda net, x: net.head.bias.data.clamp_(-0.01, 0.01)).to(devices[0])
    wrapped = DataParallel(net, devices[:count])
    for _ in range(4):
        wrapped(inputs(devices[0]))
        net.head.bias.data.add_(0.5)
    assert net.head.bias.min() > 0.48


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_accumulate_over_steps_and_over_calls(devices, reentrant):
    reference = Net(reentrant=reentrant).requires_grad_().double()
    net = Net(reentrant=reentrant).requires_grad_().to(devices[0])
    wrapped = DataParallel(net, devices[:3])
    batches = [inputs("cpu") for _ in range(3)]
    for model, dtype in ((reference, torch.float64), (wrapped, torch.float32)):
        first, second, third = (x.to(dtype) for x in batches)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            optimizer.step()
            model(first).sum().backward()
            (model(second).square().sum() + model(third).sum()).backward()
    assert_same_gradients(wrapped, reference)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_call_with_other_weights_leaves_a_pending_backward_pass_alone(devices, reentrant):
    """A mean teacher swaps its weights in, and out again, between forward and backward."""
    reference = Net(reentrant=reentrant).requires_grad_().double()
    wrapped = DataParallel(Net(reentrant=reentrant).requires_grad_().to(devices[0]), devices[:3])
    x = inputs("cpu")
    reference(x.double()).square().sum().backward()

    loss = wrapped(x).square().sum()
    wrapped.module.head.weight.data.mul_(2)
    with torch.no_grad():
        wrapped(x)
    wrapped.module.head.weight.data.div_(2)
    loss.backward()
    assert_same_gradients(wrapped, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_outlives_its_wrapper(devices, reentrant):
    reference = Net(reentrant=reentrant).double()
    net = Net(reentrant=reentrant).to(devices[0])
    x = inputs("cpu")
    reference(x.double()).sum().backward()
    DataParallel(net, devices[:3])(x).sum().backward()
    assert_same_gradients(net, reference)


@pytest.mark.virtual
@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("reentrant", [None, False])
def test_a_device_holds_one_copy_in_every_mode(devices, reentrant):
    before = allocated(devices[1])
    net = Net(reentrant=reentrant).requires_grad_().to(devices[0])
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    wrapped = DataParallel(net, devices[:2])
    x = inputs(devices[0], rows=2)
    for _ in range(3):
        for mode in (torch.enable_grad, torch.no_grad):
            wrapped.train(mode is torch.enable_grad)
            torch.accelerator.reset_peak_memory_stats(devices[1])
            with mode():
                output = wrapped(x)
            peak = torch.accelerator.max_memory_allocated(devices[1]) - before
            # Small tensors arrive in a packet, which is as large as they are.
            assert peak < 2.5 * WEIGHT_BYTES
            assert allocated(devices[1]) - before < 1.5 * WEIGHT_BYTES
            if output.requires_grad:
                loss = output.sum()
                loss.backward()
                optimizer.step()


@pytest.mark.virtual
@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("way", ["wrapper.cpu", "parent.cpu", "module.cpu", "del"])
def test_no_copy_is_left(devices, way):
    before = [allocated(device) for device in devices[:3]]
    holder = nn.Sequential(DataParallel(Net().to(devices[0]), devices[:3]))
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            traffic_of_step(holder, inputs(devices[0]))
    assert allocated(devices[2]) - before[2] >= WEIGHT_BYTES

    net = holder[0].module
    if way == "del":
        del holder[0]
        assert [allocated(device) for device in devices[1:3]] == before[1:]
        return
    # While a state dict holds the old memory, only the wrapper can know of a move.
    state = None if way == "module.cpu" else net.state_dict()
    moved_module = {"wrapper.cpu": holder[0], "parent.cpu": holder, "module.cpu": net}[way]
    moved_module.cpu()
    assert [allocated(device) for device in devices[1:3]] == before[1:]
    del state
    assert allocated(devices[0]) == before[0]
    assert_step_is_right(holder[0].to(devices[0]), inputs(devices[0]))


@pytest.mark.virtual
@pytest.mark.usefixtures("no_collection")
def test_a_device_that_is_taken_off_the_list_keeps_nothing(devices):
    before = allocated(devices[2])
    wrapped = DataParallel(Net().to(devices[0]), devices[:3], check=False)
    wrapped(inputs(devices[0]))
    wrapped.device_ids.pop()
    assert_step_is_right(wrapped, inputs(devices[0]))
    assert allocated(devices[2]) == before


@pytest.mark.virtual
def test_a_move_to_the_same_place_or_new_data_for_one_weight_keeps_the_others(devices):
    net = Net().to(devices[0])
    wrapped = DataParallel(net, devices[:2], check=False)
    x = inputs(devices[0])
    wrapped(x)
    for _ in range(2):
        wrapped.to(devices[0])
        for parameter in net.head.parameters():
            parameter.data = parameter.data * 2
        assert traffic_of_step(wrapped, x).bytes < WEIGHT_BYTES / 2


class Picky(Net):
    """The check of the first call meets errors, for a few rows or for the whole batch."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def forward(self, x):
        try:
            self.rows.index(len(x))
        except ValueError as error:
            raise RuntimeError("another size") from error
        return super().forward(x)


@pytest.mark.virtual
@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("rows", [(4, 8), (4,)], ids=str)
def test_errors_in_the_check_do_not_keep_the_wrapper_alive(devices, rows):
    warnings.filterwarnings("ignore", "DataParallel")
    before = allocated(devices[1])
    DataParallel(Picky(rows).to(devices[0]), devices[:2])(inputs(devices[0], rows=8))
    assert allocated(devices[1]) == before
