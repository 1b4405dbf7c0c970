"""Under install(), a program that names CUDA runs on the CPU of a machine that has none.

This process has virtual devices. cases/no_accelerator.py has what needs a machine with nothing.
"""

import copy
import inspect
import io
import os
import pickle
import re
import subprocess
import sys
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.cuda import synchronize
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import pydevsync
from pydevsync._align.missing import log
from pydevsync._cli.report import report_repairs
from support.numerics import assert_same, needs_torchscript
from support.paths import CASES

pytestmark = [
    pytest.mark.virtual,
    pytest.mark.filterwarnings("ignore:.*(deprecated|no longer recommended)"),
]

CPU = torch.device("cpu")
NO_CUDA = (AssertionError, RuntimeError, TypeError)  # which one depends on torch's build
VALUES = [[1.0, 2.0], [3.0, 4.0]]

# Each sends the values of x to a GPU.
TRANSFERS = {
    "cuda()": lambda x: x.cuda(),
    "cuda(index)": lambda x: x.cuda(3, True),
    "cuda(device=name)": lambda x: x.cuda(device="cuda:1", non_blocking=True),
    "cuda(other.device)": lambda x: x.cuda(x.device),
    "cuda(other.get_device())": lambda x: x.cuda(x.get_device()),
    "to(name)": lambda x: x.to("cuda"),
    "to(large index)": lambda x: x.to("cuda:300"),
    "to(name with get_device())": lambda x: x.to(f"cuda:{x.get_device()}"),
    "to(device, dtype)": lambda x: x.to(torch.device("cuda", 1), torch.float32),
    "to(device=)": lambda x: x.to(device="cuda:0", non_blocking=True),
    "type(class)": lambda x: x.type(torch.cuda.FloatTensor),
    "type(name)": lambda x: x.type(dtype="torch.cuda.FloatTensor"),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
    "as_tensor(array)": lambda x: torch.as_tensor(x.numpy(), device="cuda"),
    "asarray(array)": lambda x: torch.asarray(x.numpy(), device="cuda"),
    "tensor": lambda x: torch.tensor(x.tolist(), device="cuda"),
    "new_tensor": lambda x: x.new_tensor(x.tolist(), device="cuda"),
    "zeros_like": lambda x: torch.zeros_like(x, device="cuda").add_(x),
    "operator": lambda x: torch.ops.aten._to_copy(x, device=torch.device("cuda")),
    "FloatTensor(list)": lambda x: torch.cuda.FloatTensor(x.tolist()),
    "FloatTensor(array)": lambda x: torch.cuda.FloatTensor(x.numpy()),
    "FloatTensor(sizes)": lambda x: torch.cuda.FloatTensor(2, 2, device=0).copy_(x),
}


@pytest.fixture
def installed():
    pydevsync.install()
    yield
    pydevsync.uninstall()


@pytest.fixture(params=[True, False], ids=["align", "no align"])
def either_install(request):
    pydevsync.install(align=request.param)
    yield
    pydevsync.uninstall()


@pytest.mark.parametrize("transfer", TRANSFERS.values(), ids=TRANSFERS)
def test_a_transfer_gives_a_copy_on_the_cpu(either_install, transfer):
    source = torch.tensor(VALUES)
    result = transfer(source)
    assert result.device == CPU and result.tolist() == VALUES
    result.zero_()
    assert source.tolist() == VALUES
    assert result.cuda() is result and result[0].to("cuda").data_ptr() == result.data_ptr()


@pytest.mark.parametrize("transfer", TRANSFERS.values(), ids=TRANSFERS)
def test_it_raises_with_the_repair_off_and_after_uninstall(transfer):
    pydevsync.install(missing_devices=False)
    try:
        with pytest.raises(NO_CUDA):
            transfer(torch.tensor(VALUES))
        pydevsync.install()
    finally:
        pydevsync.uninstall()
    with pytest.raises(NO_CUDA), pydevsync.auto_align():
        transfer(torch.tensor(VALUES))


@pytest.mark.parametrize(
    "send_to_gpu",
    [
        lambda model: model.cuda(),
        lambda model: model.to("cuda:1").double(),
        lambda model: copy.deepcopy(model.cuda()),
    ],
)
def test_weights_put_aside_on_the_cpu_stop_training(installed, send_to_gpu):
    model = send_to_gpu(nn.Linear(2, 2))
    before = model.weight.tolist()
    by_method = model.state_dict()["weight"].cpu()
    by_name = model.weight.detach().to("cpu")
    model.weight.data.zero_()
    assert by_method.tolist() == by_name.tolist() == before
    assert by_method.cpu() is by_method


def gradient_of(x):
    x.requires_grad_().square().sum().backward()
    return x.grad


# Each makes a tensor that would be on the GPU if x were.
DERIVED = {
    "operator": lambda x: x * 2,
    "keywords": lambda x: torch.add(input=x, other=1),
    "list": lambda x: torch.cat([x, x]),
    "tuple": lambda x: x.sort()[0],
    "cast": lambda x: x.to(torch.float64).type(torch.float32),
    "like": lambda x: torch.ones_like(x, device=None),
    "its device": lambda x: torch.ones(2, device=x.device),
    "module": lambda x: nn.Linear(2, 2).to(x.device).weight.data,
    "gradient": gradient_of,
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_what_is_computed_on_the_gpu_is_there_already(either_install, derive):
    result = derive(torch.ones(2).cuda())
    on_host = result.cpu()
    result.cuda().zero_()
    assert not result.any() and on_host.all()


@pytest.mark.parametrize(
    "send",
    [lambda x, other: x.to(other.device), lambda x, other: x.to(other), torch.Tensor.type_as],
)
def test_a_transfer_to_another_tensors_device_copies_only_to_the_gpu(installed, send):
    source = torch.ones(2)
    send(source, torch.ones(1).cuda()).zero_()
    assert source.all()
    assert send(source, torch.ones(1)) is source


def test_what_the_gpu_writes_to_the_host_stays_there(installed):
    on_gpu = torch.ones(2).cuda()
    for on_host in (torch.empty(2).copy_(on_gpu), torch.ones_like(on_gpu, device="cpu")):
        assert on_host.cpu() is on_host and on_host.cuda() is not on_host


def test_a_parameter_that_is_sent_alone_is_no_parameter_as_on_a_gpu(installed):
    model = nn.Module()
    model.scale = nn.Parameter(torch.ones(1)).cuda()
    assert not model.state_dict()


def test_a_mark_does_not_keep_memory(installed):
    result = torch.ones(2).cuda() * 2
    storage = StorageWeakRef(result.untyped_storage())
    del result
    assert storage.expired()


def test_a_model_trains_as_on_the_cpu(either_install):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 4))
        model[3].weight = model[2].weight
        model.to(device)
        inputs = torch.randn(5, 3, device=device, requires_grad=True)
        model(inputs)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(inputs.to(device)).square().sum().backward()
            optimizer.step()
        return model.state_dict(), inputs.grad

    assert_same(train("cuda"), train("cpu"))


def test_other_kinds_of_tensor(installed):
    sparse = torch.eye(2).to_sparse()
    assert_same(sparse.cuda().to_dense(), torch.eye(2))
    assert_same(torch.vmap(lambda row: row.cuda().cpu())(torch.eye(2)), torch.eye(2))
    assert_same(torch.func.grad(lambda x: x.cuda().sum())(torch.zeros(2)), torch.ones(2))
    jagged = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged, device="cuda")
    assert (jagged.cuda() * 2).values().tolist() == [2, 2]
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1)]).cuda()
    assert packed.data.device == CPU
    image = torch.ones(1, 2, 3, 3).cuda(memory_format=torch.channels_last)
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight.device == CPU


def test_it_reaches_threads_backward_passes_and_auto_align(either_install):
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad_output):
            return grad_output * torch.tensor(2.0).cuda()

    def gradient():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda grad: grad * torch.full((1,), 5.0, device="cuda"))
        y = checkpoint(lambda x: x * torch.tensor(3.0).cuda(), x, use_reentrant=False)
        Doubles.apply(y).backward()
        return x.grad.item()

    with ThreadPoolExecutor(1) as pool:
        assert gradient() == pool.submit(gradient).result() == 30
    with pydevsync.auto_align(strict=True):
        assert gradient() == 30


def test_a_custom_encoder_layer_is_repaired_in_evaluation(installed):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.self_attn = nn.MultiheadAttention(2, 1)

        def forward(self, x, **masks):
            return x + torch.ones(1).cuda()

    encoder = nn.TransformerEncoder(Layer(), 2, enable_nested_tensor=False).eval()
    assert_same(encoder(torch.zeros(1, 1, 2)), torch.full((1, 1, 2), 2.0))


def test_the_default_device_and_type(installed):
    with torch.device("cuda:1"):
        assert nn.Linear(1, 1).weight.device == CPU
    try:
        torch.set_default_device("cuda")
        assert torch.ones(1).device == CPU
        torch.set_default_device(None)
        for name in ("torch.cuda.DoubleTensor", torch.cuda.DoubleTensor):
            torch.set_default_tensor_type(name)
            assert torch.ones(1).type() == "torch.DoubleTensor"
            torch.set_default_tensor_type(torch.FloatTensor)
    finally:
        torch.set_default_device(None)
        torch.set_default_tensor_type(torch.FloatTensor)


def test_the_legacy_types_keep_their_dtypes(installed):
    assert torch.cuda.LongTensor([1]).dtype == torch.cuda.LongTensor.dtype == torch.int64
    assert torch.ones(1).type(torch.cuda.ByteTensor).dtype == torch.uint8
    sparse = torch.cuda.sparse.FloatTensor(torch.tensor([[1]]), torch.ones(1), (2,))
    assert sparse.to_dense().tolist() == [0, 1]


def test_questions_get_their_true_answers(installed):
    x = torch.ones(1).cuda()
    torch.cuda.set_device(0)
    assert not torch.cuda.is_available() and not torch.cuda.is_initialized()
    assert torch.cuda.device_count() == 0
    assert not x.is_cuda and not isinstance(x, torch.cuda.FloatTensor)
    assert torch.device("cuda:1").type == "cuda"
    for question in ("get_device_properties", "get_device_name", "get_device_capability"):
        with pytest.raises(NO_CUDA):
            getattr(torch.cuda, question)(0)


@pytest.mark.parametrize("name", ["cuda:x", "cuda:01", "cuda:-2", "cuda: 0", "gpu", "CUDA", 1.5])
def test_what_names_no_device_is_still_refused(installed, name):
    with pytest.raises((RuntimeError, TypeError)):
        torch.ones(1, device=name)


def test_the_runtime_and_memory_statistics(installed):
    for device in (1, "cuda", torch.device("cuda:0"), CPU):
        torch.cuda.set_device(device)
        synchronize(device)  # a name from before install()
        torch.cuda.reset_peak_memory_stats(device=device)
        torch.cuda.set_per_process_memory_fraction(0.5, device)
        with torch.cuda.device(device):
            assert torch.cuda.current_device() == 0
    assert torch.cuda.max_memory_allocated(0) == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert torch.cuda.memory_stats() == {}
    assert "CPU" in torch.cuda.memory_summary(abbreviated=True)
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total


def test_streams_and_events(installed):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True)
    start.record()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    side = torch.cuda.Stream(device=1, priority=-1)
    side.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("prefetch"):
        batch = torch.ones(2).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_event(side.record_event(end))
    batch.record_stream(torch.cuda.current_stream())
    with side:
        side.synchronize()
    end.synchronize()
    assert end.query() and side.query() and not torch.cuda.is_current_stream_capturing()
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0


def test_cuda_generators_and_random_states_are_the_cpus(installed):
    generator = torch.Generator(device="cuda").manual_seed(1)
    expected = torch.randn(3, generator=torch.Generator().manual_seed(1))
    assert_same(torch.randn(3, generator=generator, device="cuda"), expected)

    state = torch.cuda.get_rng_state()
    first = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # a real GPU's is ignored
    assert_same(torch.rand(3, device="cuda"), first)


def saved_on_gpu(save, value):
    file = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", lambda storage: "cuda:1"):
        save(value, file)
    file.seek(0)
    return file


def save_in_the_old_format(value, file):
    torch.save(value, file, _use_new_zipfile_serialization=False)


def load_the_old_format(file):
    if torch.__version__ >= "2.16":  # it refuses this format with weights_only
        return torch.load(file, weights_only=False)
    return torch.load(file)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (torch.save, torch.load),
        (save_in_the_old_format, load_the_old_format),
        (pickle.dump, pickle.load),
        (torch.save, lambda file: torch.load(file, map_location="cuda")),
        (torch.save, lambda file: torch.load(file, map_location={"cuda:1": "cuda:0"})),
        (torch.save, lambda file: torch.load(file, map_location=lambda s, _: s.cuda(1))),
    ],
)
def test_a_gpus_checkpoint_loads(installed, save, load):
    state = {"weight": torch.randn(2, 3), "steps": torch.arange(3)}
    loaded = load(saved_on_gpu(save, state))
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


@needs_torchscript
def test_a_gpus_script_module_loads(installed, tmp_path):
    model = nn.Linear(2, 2)
    torch.jit.script(model).save(tmp_path / "cpu.pt")
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt") as source,
        zipfile.ZipFile(tmp_path / "gpu.pt", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    for file in (tmp_path / "gpu.pt", io.BytesIO((tmp_path / "gpu.pt").read_bytes())):
        assert_same(torch.jit.load(file).weight, model.weight)
    assert_same(torch.jit.load(tmp_path / "cpu.pt", "cuda").weight, model.weight)
    pydevsync.uninstall()
    with pytest.raises(NO_CUDA):
        torch.jit.load(tmp_path / "gpu.pt")


@pytest.mark.parametrize("device_map", ["cuda", {"transformer": "cuda:0", "lm_head": "cuda:1"}])
def test_transformers_loads_a_model_onto_cuda(installed, tmp_path, device_map):
    from transformers import GPT2Config, GPT2LMHeadModel

    saved = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12, vocab_size=9)).eval()
    saved.save_pretrained(tmp_path)
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path, device_map=device_map)
    ids = torch.tensor([[1, 2]])
    torch.testing.assert_close(loaded(ids.cuda()).logits, saved(ids).logits)


def test_our_own_functions_take_a_missing_device(installed):
    assert pydevsync.migrate({"x": torch.ones(1)}, "cuda:1")["x"].device == CPU


def test_compiled_code_is_repaired_in_one_graph(either_install):
    def function(x):
        y = x.cuda().add_(torch.ones(2, device="cuda:1"))
        return y.to(torch.device("cuda"), torch.float64).half().cpu() + torch.zeros(2).to(y.device)

    x = torch.ones(2)
    torch.compiler.reset()
    assert torch.compile(function, backend="aot_eager", fullgraph=True)(x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


def test_fake_tensors_stay_on_cuda(installed, capsys):
    with FakeTensorMode():
        assert torch.empty(2, device="cuda:0").is_cuda
    assert not capsys.readouterr().err


@needs_torchscript
def test_torchscript_and_pickle_see_torchs_own_objects(either_install):
    def noise(x: torch.Tensor, generator: torch.Generator | None = None):
        return nn.init.uniform_(x, generator=generator)

    assert torch.jit.script(noise)(torch.full((2,), 5.0)).max() < 1
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x = torch.randn(2, 3, 8)
    torch.testing.assert_close(torch.jit.script(encoder)(x), encoder(x))

    assert isinstance(torch.default_generator, torch.Generator)
    assert type(torch.Generator()) is type(torch.default_generator)
    values = [torch.Generator, torch.cuda.FloatTensor, torch.cuda.synchronize, torch.Generator()]
    pickled = pickle.dumps([*values, torch.cuda.memory_stats(), torch.ones(1).cuda()])
    assert b"pydevsync" not in pickled and pickle.loads(pickled)[:3] == values[:3]


def test_uninstall_restores_every_attribute_and_every_functions_code():
    owners = [torch, torch.cuda, torch.cuda.sparse, torch.cuda.nvtx, torch.cuda.profiler, torch.jit]
    owners += [torch.accelerator, torch.serialization, torch.distributed, threading.Thread]
    owners += [torch.utils._device, torch.utils.data.dataloader, torch.utils.data._utils.fetch, nn]
    owners += [value for owner in owners for value in vars(owner).values() if type(value) is type]
    owners += [torch.Generator, torch.cuda.Stream, torch.cuda.Event]

    def state(value):
        if type(value) is types.FunctionType:
            return id(value), value.__code__, value.__kwdefaults__, list(vars(value))
        return id(value)

    def snapshot():
        return [{name: state(value) for name, value in vars(owner).items()} for owner in owners]

    before = snapshot()
    signature = inspect.signature(torch.cuda.synchronize)
    pydevsync.install()
    try:
        assert snapshot() != before
        assert inspect.signature(torch.cuda.synchronize) == signature
    finally:
        pydevsync.uninstall()
    assert snapshot() == before


def test_the_first_repair_is_said_at_once_and_each_line_is_reported(installed, capsys, monkeypatch):
    monkeypatch.setattr(log, "_repairs", {})
    source = "for _ in range(2): torch.ones(1).cuda()\ntorch.cuda.set_device(2)\ntorch.ones(1)"
    exec(compile(source, "odd\n\x1b[2Jname.py", "exec"), {"torch": torch})
    assert capsys.readouterr().err == "pydevsync: cuda:0 is missing; using the CPU.\n"
    report_repairs(os.getpid())
    assert capsys.readouterr().err.splitlines()[1:3] == [
        r"  odd\n\x1b[2Jname.py:1: cuda:0 is missing; using the CPU",
        r"  odd\n\x1b[2Jname.py:2: cuda:2 is missing; using the CPU",
    ]


def test_the_log_is_bounded(monkeypatch):
    monkeypatch.setattr(log, "_repairs", {})
    for number in range(2000):
        log.record(f"repair {number}")
    assert len(log.repairs()) == 1001 and log.repairs()[-1].file == "(other lines)"


def test_a_machine_with_no_accelerator_under_run():
    program = CASES / "no_accelerator.py"
    command = [sys.executable, "-m", "pydevsync", "run", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    lines = program.read_text().splitlines()
    marked = {number for number, line in enumerate(lines, 1) if line.endswith("# repaired")}
    reported = re.findall(rf"^  {re.escape(str(program))}:(\d+): ", done.stderr, re.MULTILINE)
    assert set(map(int, reported)) == marked
    assert done.stderr.count("pydevsync: cuda:") == done.stderr.count("pydevsync: there is no") == 1
