"""Under install(): an index past the last device, and a device's tensor where the host's is due."""

import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, random_split

import pydevsync
from pydevsync._devices import accelerators
from support.numerics import assert_same

pytestmark = pytest.mark.both_kinds


@pytest.fixture(autouse=True, params=[True, False], ids=["align", "no align"])
def installed(request):
    pydevsync.install(align=request.param)
    yield
    pydevsync.uninstall()


@pytest.fixture
def last(devices):
    """The accelerator with the highest index."""
    return accelerators()[-1]


@pytest.fixture
def beyond(last):
    """A device that is missing, and that wraps round to the last."""
    return torch.device(last.type, 2 * last.index + 1)


def seeded(device="cpu"):
    return torch.Generator(device).manual_seed(3)


def test_an_index_wraps_round(last, beyond, capsys):
    x = torch.randn(2)
    for name in (beyond, str(beyond), beyond.index, last.index + 256 * (last.index + 1)):
        assert x.to(name).device == torch.ones(1, device=name).device == last
    assert nn.Linear(1, 1).to(beyond.index).weight.device == last
    assert torch.Generator(beyond).device == last
    assert pydevsync.migrate(x, beyond).device == last
    with beyond:
        assert torch.ones(1).device == last
    assert capsys.readouterr().err == f"pydevsync: {beyond} is missing; using {last}.\n"


def test_a_device_that_exists_is_left_alone(devices, capsys):
    for device in devices:
        assert torch.ones(1).to(device.index).device == device
    with pytest.raises(RuntimeError, match="negative"):
        torch.ones(1).to(-1)
    assert not capsys.readouterr().err


def test_the_current_device_wraps_round(last, beyond):
    with torch.accelerator.device_index(beyond.index):
        assert torch.accelerator.current_device_index() == last.index
    with torch.accelerator.device_index(0):
        torch.accelerator.set_device_index(beyond.index)
        torch.accelerator.synchronize(beyond)
        assert torch.ones(1, device=last.type).device == last


def test_torch_cuda_wraps_round(last, beyond):
    if last.type != "cuda":
        pytest.skip("needs CUDA devices, real or virtual")
    assert torch.ones(1).cuda(beyond.index).device == last
    assert torch.ones(1).untyped_storage().cuda(beyond.index).device == last
    assert torch.cuda.Stream(beyond).device == torch.cuda.current_stream(beyond).device == last
    assert torch.cuda.memory_allocated(beyond) == torch.cuda.memory_allocated(last)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(beyond).to(last), beyond)
    with torch.cuda.device(beyond):
        assert torch.cuda.current_device() == last.index
    with torch.cuda.device(0):
        torch.cuda.set_device(beyond.index)
        torch.cuda.synchronize(device=beyond)
        assert torch.ones(1).cuda().device == last
    assert isinstance(torch.cuda.Event(enable_timing=True), torch.cuda.Event)
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_properties(beyond)


@pytest.mark.parametrize(("save", "load"), [(torch.save, torch.load), (pickle.dump, pickle.load)])
def test_a_checkpoints_index_wraps_round(last, beyond, save, load):
    weight = torch.randn(3)
    file = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", lambda storage: str(beyond)):
        save(weight, file)
    file.seek(0)
    loaded = load(file)
    assert loaded.device == last
    assert_same(loaded, weight)


def test_data_parallel_takes_more_ids_than_there_are_devices(devices, beyond):
    model = nn.Linear(2, 2)
    x = torch.randn(4, 2)
    expected = model(x)
    wrapper = nn.DataParallel(model.to(devices[0]), device_ids=[0, beyond.index])
    torch.testing.assert_close(wrapper(x).cpu(), expected)


def test_the_function_data_parallel_wraps_round(last, beyond):
    model = nn.Linear(2, 2).to(last)
    x = torch.randn(4, 2, device=last)
    if last.type != "cuda":
        pytest.skip("needs CUDA devices, real or virtual")
    assert_same(nn.parallel.data_parallel(model, x, [beyond.index]), model(x))


def test_numpy_gets_a_read_only_copy(last):
    values = torch.arange(6.0).view(2, 3).t()
    tensor = values.to(last)
    for array in (tensor.numpy(), np.asarray(tensor)):
        np.testing.assert_array_equal(array, values.numpy(), strict=True)
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    assert np.asarray(tensor, dtype=np.int32).tolist() == values.tolist()
    assert np.concatenate([tensor, tensor]).shape == (6, 2)
    assert np.allclose(tensor, values) and np.median(tensor) == 2.5
    assert np.array([tensor.sum(), tensor.max()]).tolist() == [15, 5]


def test_numpy_keeps_what_torch_allows_and_refuses(last):
    on_cpu = torch.zeros(1)
    on_cpu.numpy()[0] = 1
    assert on_cpu.item() == 1
    assert on_cpu.to(last).numpy(force=True).flags.writeable
    with pytest.raises(RuntimeError, match="requires grad"):
        torch.ones(1, device=last, requires_grad=True).numpy()
    with pytest.raises(TypeError, match="meta"):
        torch.ones(1, device="meta").numpy()


def fill_a_slice(device, generator):
    whole = torch.zeros(40, 2, device=device)
    whole[:, 1].normal_(generator=generator)
    return whole


# Each draws numbers for a device, from the generator g.
DRAWS = {
    "randn": lambda device, g: torch.randn(40, generator=g, device=device),
    "leaf": lambda device, g: torch.rand(3, generator=g, device=device, requires_grad=True),
    "randperm": lambda device, g: torch.randperm(9, generator=g, device=device),
    "like": lambda device, g: torch.randn_like(torch.ones(3, device=device), generator=g),
    "out": lambda device, g: torch.rand(2, 3, generator=g, out=torch.empty(0, device=device)),
    "in place": lambda device, g: torch.empty(5, 8, device=device).t().uniform_(generator=g),
    "slice": fill_a_slice,
    "multinomial": lambda device, g: torch.ones(9, device=device).multinomial(4, generator=g),
    "normal": lambda device, g: torch.normal(torch.ones(4, device=device), 2.0, generator=g),
    "poisson": lambda device, g: torch.poisson(torch.ones(9, device=device), g),
    "kaiming": lambda device, g: nn.init.kaiming_uniform_(
        nn.Linear(3, 3, device=device).weight, generator=g
    ),
    "xavier": lambda device, g: nn.init.xavier_normal_(
        nn.Linear(3, 3, device=device).weight, generator=g
    ),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_cpu_generator_fills_a_device_tensor_with_the_cpus_numbers(last, draw):
    generator = seeded()
    reference_generator = seeded()
    result = draw(last, generator)
    expected = draw("cpu", reference_generator)
    assert result.device == last and result.is_leaf
    assert result.requires_grad == expected.requires_grad
    assert_same(result, expected)
    assert_same(generator.get_state(), reference_generator.get_state())


def test_a_devices_generator_fills_a_cpu_tensor(last):
    result = torch.randn(4, generator=seeded(last))
    assert result.is_cpu
    assert_same(result, torch.randn(4, generator=seeded(last), device=last))


def test_a_draw_still_refuses_to_overwrite_a_parameter(last):
    with pytest.raises(RuntimeError, match="leaf Variable"):
        torch.ones(2, device=last, requires_grad=True).normal_(generator=seeded())


def test_random_states_that_were_loaded_onto_a_device(last):
    generator = seeded()
    file = io.BytesIO()
    torch.save([torch.get_rng_state(), generator.get_state()], file)
    expected = torch.rand(3), torch.rand(3, generator=generator)
    file.seek(0)
    default_state, own_state = torch.load(file, map_location=last)
    torch.set_rng_state(default_state)
    assert generator.set_state(own_state) is generator
    assert_same((torch.rand(3), torch.rand(3, generator=generator)), expected)


def batches(device, **options):
    dataset = TensorDataset(torch.arange(7, device=device))
    loader = DataLoader(dataset, batch_size=2, shuffle=True, generator=seeded(), **options)
    return [batch for _ in range(2) for (batch,) in loader]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "options",
    [
        {"pin_memory": True},
        {"num_workers": 2, "multiprocessing_context": "fork", "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "fork", "pin_memory": True},
    ],
    ids=" ".join,
)
def test_a_data_loader_takes_a_dataset_on_a_device(last, options):
    loaded = batches(last, **options)
    assert {batch.device for batch in loaded} == {last}
    assert_same(loaded, batches("cpu", **options))


def test_a_workers_own_error_still_arrives(last):
    def collate(batch):
        raise RuntimeError("a bad sample")

    with pytest.raises(RuntimeError, match=r"(?s)in DataLoader worker.*a bad sample"):
        list(DataLoader([0], num_workers=1, multiprocessing_context="fork", collate_fn=collate))


def test_shuffling_under_a_default_device(last):
    def shuffled():
        parts = random_split(range(6), [2, 4], generator=seeded())
        sampler = WeightedRandomSampler([1, 2, 3], 5, generator=seeded())
        return batches("cpu"), [list(part) for part in parts], list(sampler)

    with last:
        on_device = shuffled()
    assert_same(on_device, shuffled())
