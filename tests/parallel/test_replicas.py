"""However a module reaches its state, a replica reaches its own, and it never goes stale."""

import contextvars
import functools
import types
import weakref

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import pydevsync
from support.models import batch, gradients, tiny
from support.numerics import HAS_TORCHSCRIPT, assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "error:DataParallel"
)
GLOBAL_LAYER = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.fc = nn.Linear(5, 5)
        self.unused = nn.Linear(1, 1)
        self.extra = lambda x: 0

    def forward(self, x):
        return self.fc(x).tanh() + self.extra(x)


class Helper:
    __slots__ = ("owner",)

    def __init__(self, owner):
        self.owner = owner

    def __call__(self, x):
        return self.owner.fc(x)


def through_a_global(net):
    global GLOBAL_LAYER
    GLOBAL_LAYER = net.fc
    net.extra = lambda x: torch.sin(GLOBAL_LAYER(x))


def set_extra(make):
    """Return a function that gives a net the extra term ``make(net)``."""
    return lambda net: setattr(net, "extra", make(net))


def tie(net):
    net.extra = nn.Linear(5, 5).to(net.fc.weight.device)
    net.extra.weight = net.fc.weight


def in_containers(net):
    net.parts = {
        "layers": [(net.fc, torch.arange(5.0).to(net.fc.weight.device))],
        "device": net.fc.weight.device,
    }

    def extra(x):
        ((layer, offset),) = net.parts["layers"]
        return layer(x + offset) + torch.ones(5, device=net.parts["device"])

    net.extra = extra


def steering_hook(net):
    vector = torch.arange(5.0).to(net.fc.weight.device)
    net.fc.register_forward_hook(lambda module, inputs, output: output + vector * net.fc.bias)


def recomputed(*, reentrant):
    return set_extra(lambda net: lambda x: checkpoint(net.fc, net.fc(x), use_reentrant=reentrant))


# Each of these prepares a net so that it reaches its state in another way.
FORMS = {
    "penalty": set_extra(lambda net: lambda x: sum(p.square().sum() for p in net.fc.parameters())),
    "state_dict": set_extra(lambda net: lambda x: net.state_dict()["fc.bias"]),
    "default argument": set_extra(lambda net: lambda x, w=net.fc.weight, *, fc=net.fc: fc(x @ w)),
    "partial": set_extra(lambda net: functools.partial(nn.functional.linear, weight=net.fc.weight)),
    "tensor method": set_extra(lambda net: net.fc.bias.mul),
    "helper object": set_extra(Helper),
    "namespace": set_extra(
        lambda net: functools.partial(
            lambda space, x: space.fc(x), types.SimpleNamespace(fc=net.fc)
        )
    ),
    "weak reference": set_extra(lambda net: lambda x, fc=weakref.ref(net.fc): fc()(x)),  # noqa: B008
    "global": through_a_global,
    "containers": in_containers,
    "tied": tie,
    "keyed by module": set_extra(
        lambda net: functools.partial(lambda table, x: table.get(net.fc, 0), {net.fc: 3})
    ),
    "only parameters": set_extra(
        lambda net: lambda x: sum(isinstance(p, nn.Parameter) for p in net.parameters())
    ),
    "hook": steering_hook,
    "parametrization": lambda net: parametrizations.weight_norm(net.fc),
    "old weight norm": lambda net: nn.utils.weight_norm(net.fc),
    "pruning": lambda net: prune.l1_unstructured(net.fc, "weight", 3),
    "accelerate": lambda net: add_hook_to_module(
        net.fc, AlignDevicesHook(net.fc.weight.device.index or net.fc.weight.device)
    ),
    "compiled child": lambda net: setattr(net, "fc", torch.compile(net.fc, backend="eager")),
    "compiled in place": lambda net: net.compile(backend="eager"),
    "scripted child": lambda net: setattr(net, "fc", torch.jit.script(nn.Sequential(net.fc))),
    "traced child": lambda net: setattr(net, "fc", torch.fx.symbolic_trace(nn.Sequential(net.fc))),
    "checkpoint": recomputed(reentrant=False),
    "reentrant checkpoint": recomputed(reentrant=True),
}
if not HAS_TORCHSCRIPT:
    del FORMS["scripted child"]


def step(model, device):
    """Return the output and the gradients of a step, and then change every weight."""
    model.zero_grad()
    output = model(torch.linspace(-1, 1, 35).view(7, 5).to(device))
    if output.requires_grad:
        output.square().sum().backward()
    results = output.detach().cpu(), gradients(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
    return results


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_reach_state(devices, form):
    torch.compiler.reset()

    def train(wrap):
        net = Net().to(devices[1])
        FORMS[form](net)
        parameters_before = dict(net.named_parameters())
        model = wrap(net)
        results = [step(model, devices[1]) for _ in range(3)]
        for name, parameter in net.named_parameters():
            assert parameter is parameters_before[name]
        assert net.unused.bias.grad is None
        return results

    expected = train(lambda net: net)
    actual = train(lambda net: pydevsync.DataParallel(net, devices[1:4]))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def swap_items(net):
    net.factors[0], net.factors[1] = net.factors[1], net.factors[0]


CHANGES = [
    lambda net: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()}),
    lambda net: net.load_state_dict({k: v / 2 for k, v in net.state_dict().items()}, assign=True),
    lambda net: net.eval(),
    lambda net: net.fc.weight.requires_grad_(False),
    lambda net: net.fc.weight.requires_grad_(True),
    lambda net: setattr(net, "handle", net.fc.register_forward_hook(lambda _, args, y: y / 3)),
    lambda net: net.handle.remove(),
    lambda net: net.factors.append(0.5),
    swap_items,
    lambda net: setattr(net.options, "gain", 4),
    lambda net: setattr(net, "fc", nn.Sequential(net.fc, nn.Softsign())),
    lambda net: parametrizations.weight_norm(net.fc[0]),
]


def test_every_change_shows_at_the_next_call(devices):
    def make():
        net = Net().to(devices[0])
        net.factors = [1.0, 2.0]
        net.options = types.SimpleNamespace(gain=1, owner=net)
        net.extra = lambda x: (
            float(net.training) + net.options.gain * net.factors[0] * len(net.factors)
        )
        return net

    reference = make()
    wrapped = pydevsync.DataParallel(make(), devices[:3])
    for change in CHANGES:
        step(wrapped, devices[0])
        step(reference, devices[0])
        change(wrapped.module)
        change(reference)
        torch.testing.assert_close(
            step(wrapped, devices[0]), step(reference, devices[0]), rtol=1e-4, atol=1e-4
        )


def test_replicas_persist_and_what_they_write_does_not(devices):
    seen = []
    collected = []

    class Counting(Net):
        def forward(self, x):
            seen.append(self)
            if self.counts is not None:
                self.counts.append(1)
            return self.fc(x) * len(self.counts or [1])

    net = Counting().to(devices[0])
    net.counts = None
    net.fc.register_forward_hook(lambda module, inputs, output: collected.append(output))
    wrapped = pydevsync.DataParallel(net, devices[:3])
    x = torch.ones(3, 5)
    with pytest.warns(pydevsync.DeviceWarning, match="a hook on module.fc"):
        for _ in range(3):
            wrapped(x)
    assert len(collected) == 9
    collected.clear()
    net.fc._forward_hooks.clear()
    seen.clear()
    wrapped(x)
    wrapped(x)
    assert len(set(seen)) == 3
    net.counts = []
    for calls in (1, 2):
        torch.testing.assert_close(wrapped(x), net.fc(x.to(devices[0])) * calls)
    assert net.counts == [1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_survives_other_calls_before_its_backward(devices, reentrant):
    runs = []
    for count in (1, 4):
        net = Net().to(devices[0])
        recomputed(reentrant=reentrant)(net)
        wrapped = pydevsync.DataParallel(net, devices[:count])
        loss = wrapped(torch.ones(8, 5)).sum() + wrapped(torch.ones(2, 5) / 3).sum()
        with torch.no_grad():
            wrapped(torch.ones(8, 5))
        loss.backward()
        runs.append(gradients(net))
    torch.testing.assert_close(*runs)


def test_replicate(devices):
    net = Net().to(devices[0])
    tie(net)
    net.log = []
    net.fc.weight.tag = "decay"
    replicas = pydevsync.replicate(net, devices[:3])
    for replica, device in zip(replicas, devices, strict=False):
        assert replica is not net
        assert replica.log is not net.log
        assert replica._is_replica
        placement = [(name, parameter.device) for name, parameter in replica.named_parameters()]
        assert placement == [(name, device) for name, _ in net.named_parameters()]
        assert replica.extra.weight is replica.fc.weight
        assert replica.fc.weight.tag == "decay"
    assert not hasattr(net, "_is_replica")
    sum(replica.fc.bias.sum().cpu() for replica in replicas).backward()
    assert_same(net.fc.bias.grad, torch.full((5,), 3.0))
    for replica in pydevsync.replicate(net, devices[:2], detach=True):
        assert not any(parameter.requires_grad for parameter in replica.parameters())
    assert pydevsync.replicate(net, []) == []


@pytest.mark.virtual
def test_memory_is_flat(devices):
    wrapped = pydevsync.DataParallel(Net().to(devices[0]), devices[:2])
    allocated_bytes = []
    for _ in range(30):
        step(wrapped, devices[0])
        allocated_bytes.append(torch.accelerator.memory_allocated(1))
    assert max(allocated_bytes[2:]) <= allocated_bytes[1]


def test_helper_objects_and_host_tensors_advance_once_a_step(devices):
    setting = contextvars.ContextVar("setting", default=0)

    class Stateful(Net):
        def forward(self, x):
            self.helper.seen.append(1)
            self.calls += 1
            return x * len(self.helper.seen) * self.calls + self.table.numpy().sum() + setting.get()

    net = Stateful().to(devices[0])
    net.helper = types.SimpleNamespace(seen=[])
    net.calls = torch.tensor(0.0)
    net.table = torch.ones(2)
    wrapped = pydevsync.DataParallel(net, devices[:3])
    setting.set(100)
    with pytest.warns(UserWarning, match="only the first chunk"):
        assert [wrapped(torch.ones(3)).tolist() for _ in range(2)] == [[103] * 3, [106] * 3]


def test_a_module_that_records_through_a_hook_gets_every_chunk(devices):
    class Recorder(nn.Module):
        def hook(self, module, inputs, output):
            self.rows.append(len(output))

    recorder = Recorder()
    recorder.net = Net().to(devices[0])
    recorder.rows = []
    recorder.net.fc.register_forward_hook(recorder.hook)
    with pytest.warns(pydevsync.DeviceWarning, match="a hook on module.fc"):
        pydevsync.DataParallel(recorder.net, devices[:2])(torch.ones(6, 5))
    assert recorder.rows == [3, 3]


def test_a_loss_that_is_left_in_an_attribute_warns(devices):
    net = Net().to(devices[0])
    net.fc.register_forward_hook(
        lambda module, inputs, output: setattr(module, "aux", output.sum())
    )
    with pytest.warns(UserWarning, match="only the first chunk"):
        pydevsync.DataParallel(net, devices[:2])(torch.ones(6, 5))


def scaled(net, x, factor=1.0, *, offset=0.0):
    return net.fc(x) * factor + offset


class Table(dict):
    gain = 1.0


# Each of these prepares a net, and returns a function that changes it later.


def with_partial(net):
    net.extra = functools.partial(scaled, net, factor=1.0)
    return lambda: net.extra.keywords.update(factor=2.0)


def with_empty_partial(net):
    net.extra = functools.partial(scaled, net)
    return lambda: net.extra.keywords.update(offset=2.0)


def with_default(net):
    net.extra = lambda x, factor=1.0: net.fc(x) * factor
    return lambda: setattr(net.extra, "__defaults__", (2.0,))


def with_keyword_default(net):
    net.extra = lambda x, *, factor=1.0: net.fc(x) * factor
    return lambda: net.extra.__kwdefaults__.update(factor=2.0)


def with_container_attribute(net):
    net.table = Table()
    net.extra = lambda x: net.table.gain
    return lambda: setattr(net.table, "gain", 2.0)


@pytest.mark.parametrize(
    "prepare",
    [
        with_partial,
        with_empty_partial,
        with_default,
        with_keyword_default,
        with_container_attribute,
    ],
)
def test_a_change_inside_a_function_or_container_reaches_every_replica(devices, prepare):
    x = torch.randn(6, 5)
    reference = Net().double()
    change_reference = prepare(reference)
    change_reference()
    net = Net().to(devices[0])
    change = prepare(net)
    wrapped = pydevsync.DataParallel(net, devices[:3])
    wrapped(x)
    wrapped(x)
    change()
    torch.testing.assert_close(wrapped(x).cpu(), reference(x.double()).float())


def test_hooks_that_forward_adds_go_to_its_own_replica(devices):
    reference = tiny("Bert").double()
    model = tiny("Bert").to(devices[0])
    ids = batch(6)["input_ids"]
    expected = [state.float() for state in reference(ids, output_hidden_states=True).hidden_states]
    wrapped = pydevsync.DataParallel(model, devices[:3])
    assert wrapped.verify(ids, output_hidden_states=True).ok
    assert not any(module._forward_hooks for module in model.modules())
    for run in (wrapped, wrapped, model):
        states = run(ids.to(devices[0]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(states, expected, check_device=False, rtol=1e-4, atol=1e-4)


def test_a_handle_removes_the_hook_of_its_own_replica(devices):
    class Unhooking(Net):
        def forward(self, x):
            self.handle.remove()
            return self.fc(x)

    net = Unhooking().to(devices[0])
    net.handle = net.fc.register_forward_hook(lambda module, inputs, output: output * 0)
    x = torch.randn(6, 5)
    output = pydevsync.DataParallel(net, devices[:3], check=False)(x)
    torch.testing.assert_close(output.cpu(), Net().double().fc(x.double()).float())


COLLECTED = []
LAST = None


def test_verify_leaves_nothing_in_the_model_or_with_its_hooks(devices):
    class Counting(Net):
        def forward(self, x):
            self.helper.inner.calls += 1
            return self.fc(x)

    saved = {"total": torch.zeros(()).to(devices[0])}
    calls = 0

    def hook(module, inputs, output):
        global LAST
        nonlocal calls
        LAST = output
        calls += 1
        COLLECTED.append(output)
        saved["features"] = output
        saved["total"].add_(1)

    net = Counting().to(devices[0])
    net.helper = types.SimpleNamespace(inner=types.SimpleNamespace(calls=0))
    net.fc.register_forward_hook(hook)
    assert pydevsync.DataParallel(net, devices[:2]).verify(torch.randn(6, 5)).ok
    assert (net.helper.inner.calls, calls, COLLECTED, LAST) == (0, 0, [], None)
    assert list(saved) == ["total"]
    assert saved["total"] == 0
