"""The wrapper under torch's name does all that torch's class does, and all that ours does."""

import abc
import copy
import functools
import io
import pickle
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn

import pydevsync
from pydevsync import _tree
from support.commands import run_python

pytestmark = pytest.mark.filterwarnings("error:DataParallel")
TORCHS_CLASS = nn.DataParallel


@pytest.fixture
def installed():
    pydevsync.install()
    yield
    pydevsync.uninstall()


def network():
    torch.manual_seed(1)
    net = nn.Sequential(OrderedDict(body=nn.Linear(4, 8), head=nn.Linear(8, 3)))
    net.temperature = 1.0
    return net


def assert_as_on_one_device(wrapper, run=None):
    """Compare the output and the gradients with those of a new ``network`` in float64."""
    x = torch.randn(7, 4)
    reference = network().double()
    expected = reference(x.double())
    expected.square().sum().backward()
    wrapper.zero_grad()
    output = (run or wrapper)(x)
    output.square().sum().backward()
    torch.testing.assert_close(
        [output, *(parameter.grad for parameter in wrapper.parameters())],
        [expected, *(parameter.grad for parameter in reference.parameters())],
        check_device=False,
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )
    return output


class ReportsDevice(nn.Linear):
    def forward(self, x):
        return super().forward(x), self.weight.device


@pytest.mark.distinct_devices(3)
@pytest.mark.usefixtures("installed")
def test_a_model_on_a_later_device_is_replicated_from_there(devices):
    wrapper = nn.DataParallel(network().to(devices[1]), devices[:3])
    for _ in range(2):
        assert assert_as_on_one_device(wrapper).device == devices[0]
    assert wrapper.verify(torch.randn(6, 4)).ok
    assert_as_on_one_device(wrapper.to(devices[2]))

    reporting = ReportsDevice(4, 2).to(devices[1])
    outputs = nn.DataParallel(reporting, devices[:3], gather_outputs=False)(torch.randn(6, 4))
    assert [device for _, device in outputs] == [devices[1], devices[0], devices[2]]


@pytest.mark.distinct_devices(3)
@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_model_on_a_device_that_is_not_named_runs_with_one_notice(devices, on_cpu):
    device = torch.device("cpu") if on_cpu else devices[2]
    wrapper = nn.DataParallel(network().to(device), devices[:2])
    with pytest.warns(pydevsync.DeviceWarning, match=f"the model is on {device}"):
        assert_as_on_one_device(wrapper)
    assert_as_on_one_device(wrapper)


@pytest.mark.distinct_devices(2)
@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("align", [False, True])
def test_a_model_that_is_spread_runs_as_it_is_with_one_notice(devices, align):
    pydevsync.install(align=align)
    net = network().to(devices[0])
    net.head.to(devices[1])
    wrapper = nn.DataParallel(net, devices[:2])
    with pytest.warns(pydevsync.DeviceWarning, match="runs as it is"):
        assert_as_on_one_device(wrapper)
    assert assert_as_on_one_device(wrapper).device == devices[0]
    assert net.head.weight.device == devices[1]


@pytest.mark.usefixtures("installed")
def test_a_lazy_model_runs_on_one_device(devices):
    layer = nn.LazyLinear(2)
    wrapper = nn.DataParallel(layer, devices[:1])
    for _ in range(2):
        assert wrapper(torch.ones(3, 5)).shape == (3, 2)
    assert layer.weight.shape == (2, 5)


@pytest.mark.usefixtures("installed")
def test_a_subclass_may_call_the_steps_as_torch_allows(devices):
    class OverList(nn.DataParallel):
        def forward(self, x):
            inputs = [part.to(device) for part, device in zip(x.chunk(2), devices, strict=False)]
            replicas = self.replicate(self.module, self.device_ids)
            return self.gather(self.parallel_apply(replicas, inputs, None), self.output_device)

    class Uneven(nn.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return pydevsync.scatter(inputs[0], device_ids, sizes=[2, 5]), None

    class Numbering(nn.DataParallel, abc.ABC):
        def __init__(self, module, device_ids):
            super().__init__(module, device_ids)
            self.temperature = 2.0
            self.check = "its own"

        def replicate(self, module, device_ids):
            replicas = super().replicate(module, device_ids)
            for index, replica in enumerate(replicas):
                replica.index = index
            return replicas

    for subclass in (OverList, Uneven, Numbering):
        wrapper = subclass(network().to(devices[0]), devices[:2])
        assert_as_on_one_device(wrapper)
        assert isinstance(wrapper, nn.DataParallel)
        assert not isinstance(nn.DataParallel(network()), subclass)


@pytest.mark.usefixtures("installed")
def test_every_wrapper_is_an_instance_of_torchs_name():
    named = nn.DataParallel[nn.Sequential](network())
    assert type(named) is nn.DataParallel
    assert isinstance(named, pydevsync.DataParallel)
    assert isinstance(named, TORCHS_CLASS)
    assert isinstance(pydevsync.DataParallel(network()), nn.DataParallel)
    assert isinstance(TORCHS_CLASS(network(), [0]), nn.DataParallel)
    assert not isinstance(network(), nn.DataParallel)


@pytest.mark.usefixtures("installed")
def test_a_pickle_opens_as_torchs_class(devices):
    wrapper = nn.DataParallel(network().to(devices[0]), devices[:2])
    assert_as_on_one_device(wrapper)
    stored = pickle.dumps(wrapper)
    assert b"pydevsync" not in stored
    assert_as_on_one_device(pickle.loads(stored))
    pydevsync.uninstall()
    loaded = pickle.loads(stored)
    assert type(loaded) is TORCHS_CLASS
    assert vars(loaded).keys() == vars(TORCHS_CLASS(network(), [0])).keys()


def test_a_file_of_torchs_class_opens_with_weights_only(devices):
    file = io.BytesIO()
    torch.save(TORCHS_CLASS(network(), [0]).cpu(), file)
    file.seek(0)
    pydevsync.install()
    try:
        with torch.serialization.safe_globals([nn.DataParallel, nn.Sequential, nn.Linear]):
            assert_as_on_one_device(torch.load(file).to(devices[0]))
    finally:
        pydevsync.uninstall()


@pytest.mark.usefixtures("installed")
def test_our_keywords_survive_pickles_and_copies(devices):
    wrapper = nn.DataParallel(network().to(devices[0]), devices[:2], gather_outputs=False)
    with_defaults = nn.DataParallel(network().to(devices[0]), devices[:2])
    stored = pickle.dumps(wrapper)
    pydevsync.uninstall()
    for wrapper_copy in (pickle.loads(stored), copy.copy(wrapper), copy.deepcopy(wrapper)):
        assert [len(output) for output in wrapper_copy(torch.randn(6, 4))] == [3, 3]
    assert type(copy.deepcopy(wrapper)) is type(wrapper)
    assert_as_on_one_device(pickle.loads(pickle.dumps(with_defaults)))


@pytest.mark.usefixtures("installed")
def test_under_torchs_name_a_write_stays_on_the_wrapper_and_warns_once():
    wrapper = nn.DataParallel(network())
    with pytest.warns(pydevsync.DeviceWarning, match=r"set \.module\.temperature"):
        wrapper.temperature = 0.5
    wrapper.temperature = 0.25
    wrapper.note = "new"
    wrapper.body = wrapper.module.body
    assert (wrapper.temperature, wrapper.module.temperature) == (0.25, 1.0)

    wrapper = nn.DataParallel(nn.BatchNorm1d(2))
    with pytest.warns(pydevsync.DeviceWarning, match="bias was set on the wrapper"):
        wrapper.bias = nn.Parameter(torch.ones(2))
    wrapper.register_buffer("running_mean", torch.ones(2))
    wrapper.add_module("eps", nn.Linear(1, 1))
    assert {"bias", "running_mean", "eps.weight", "module.bias"} <= set(wrapper.state_dict())


@pytest.mark.usefixtures("installed")
def test_under_torchs_name_reading_a_weight_warns_once():
    wrapper = nn.DataParallel(nn.Linear(2, 3))
    assert wrapper.out_features == 3
    with pytest.warns(pydevsync.DeviceWarning, match="finds it twice"):
        assert wrapper.weight is wrapper.module.weight
    assert wrapper.weight is wrapper.module.weight


def test_on_our_class_a_write_reaches_the_model(devices):
    net = network().to(devices[0])
    net.dim = net.in_dims = 8
    wrapper = pydevsync.DataParallel(net, devices[:2])
    wrapper(torch.randn(4, 4))
    wrapper.head = nn.Linear(8, 10).to(devices[0])
    wrapper.temperature *= 0.5
    wrapper.in_dims += 1
    wrapper.dim = 0
    wrapper.note = "new"
    assert wrapper(torch.randn(4, 4)).shape == (4, 10)
    assert (net.temperature, net.in_dims, net.dim) == (0.5, 9, 8)
    assert not hasattr(net, "note")
    with mock.patch.object(wrapper, "temperature", 3.0):
        assert net.temperature == 3.0
    assert net.temperature == 0.5


def test_on_our_class_what_is_the_wrappers_own_stays_there(devices):
    class Model(nn.Linear):
        device = property(lambda self: self.weight.device)

        def encode(self, x):
            return self(x)

    class Subclass(pydevsync.DataParallel):
        def __init__(self, module):
            super().__init__(module, devices[:2])
            self.in_features = "its own"

    wrapper = Subclass(Model(2, 3).to(devices[0]))
    wrapper.device = "somewhere"
    wrapper.encode = functools.partial(wrapper.call, "encode")
    assert wrapper.module.in_features == 2
    assert wrapper.device == "somewhere"
    assert "encode" not in vars(wrapper.module)
    assert wrapper.encode(torch.ones(4, 2)).shape == (4, 3)


@pytest.mark.usefixtures("installed")
def test_passing_through_does_not_walk_the_arguments(monkeypatch):
    wrapper = nn.DataParallel(nn.Identity(), [])
    assert wrapper({"x": [pydevsync.Split("value", 0)]}) == {"x": ["value"]}

    class Untouchable(dict):
        def values(self):
            raise AssertionError("an item in the middle was opened")

    monkeypatch.delattr(_tree, "flatten")
    samples = [{}] + [Untouchable()] * 1000 + [{}]
    cyclic = {}
    cyclic["parent"] = cyclic
    assert wrapper(samples) is samples
    assert wrapper(cyclic) is cyclic


@pytest.mark.slow
def test_with_no_accelerator_it_is_compiled_exported_and_traced_whole():
    code = """
        import torch, pydevsync
        pydevsync.install()

        class Model(torch.nn.Linear):
            def forward(self, x, options):
                return {"y": super().forward(x) * options["gain"]}

        model = Model(2, 2)
        x = torch.randn(3, 2)
        for cls in (torch.nn.DataParallel, pydevsync.DataParallel):
            compiled = torch.compile(cls(model), backend="eager", fullgraph=True)
            torch.testing.assert_close(compiled(x, options={"gain": 2}), model(x, {"gain": 2}))
        layer = torch.nn.Linear(2, 2)
        wrapper = torch.nn.DataParallel(layer)
        torch.testing.assert_close(torch.export.export(wrapper, (x,)).module()(x), layer(x))
        if hasattr(torch.jit, "trace"):
            torch.testing.assert_close(torch.jit.trace(wrapper, x)(x), layer(x))
    """
    done = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
