"""The time of a step with `pydevsync.DataParallel`, the bytes that it moves, and its memory.

A step is forward plus backward on four devices, or on all the GPUs if there are two or three.

- **On virtual devices, the times say little about real GPUs.** They are the host's alone. And
  there `nn.DataParallel` runs on Python stand-ins for torch's C++ broadcast, scatter and gather,
  which only a CUDA build has. The stand-ins make the same copies, with small tensors coalesced,
  so the counts of bytes hold, but they take more of the host's time.
- In a model of many layers of which one runs, nearly all the time goes to replicating it. With
  "new weights", every weight counts as changed before each step, as it does after an optimizer's
  step. In the cases named for their MB of weights, moving those is most of the step.
- DistributedDataParallel (DDP) needs a process for each device, so it is not timed. Its bytes are
  computed, as 2(n - 1) times the trained bytes for n devices.
- With plain batch norm, `nn.DataParallel` normalizes each chunk alone, so its result is another.
- For the head and its loss, ours uses `gather_outputs=False` and `sharded_cross_entropy`.
- A fingerprint is the number by which `DataParallel` sees that a weight has changed. Summing each
  tensor reads the same bytes, and is a bound.
"""

import copy
import gc
import tracemalloc
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from case import OURS, Case, Config, Contenders, Figures, Work
from meters import measure_accelerator_peaks
from torch import Tensor, nn

import pydevsync
from families import has_several_gpus, missing, with_gradients
from pydevsync._backends import backend_for
from pydevsync._backends.reference import REFERENCE
from pydevsync._devices import accelerators
from pydevsync.testing import traffic
from pydevsync.testing._comm import stock_data_parallel

OVER_DDP_BYTES = "times the bytes that DDP moves"

Devices = list[torch.device]

_MAX_DEVICES = 4
_LLAMA_VOCABULARY = 2000


class MostlyIdle(nn.Module):
    """Has many layers to replicate, and runs only the first."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[0](x)


class LowRankAdapter(nn.Module):
    """A linear layer with LoRA's trainable product of two thin matrices added."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class LlamaWithAdapters(nn.Module):
    """A frozen Llama with LoRA of rank 8 on its queries and values. It returns only its loss."""

    def __init__(self, width: int, layers: int) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        config = LlamaConfig(
            vocab_size=_LLAMA_VOCABULARY,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=4,
        )
        self.llama = LlamaForCausalLM(config).requires_grad_(False)
        for layer in self.llama.model.layers:
            layer.self_attn.q_proj = LowRankAdapter(layer.self_attn.q_proj, rank=8)
            layer.self_attn.v_proj = LowRankAdapter(layer.self_attn.v_proj, rank=8)

    def forward(self, ids: Tensor) -> Tensor:
        return self.llama(input_ids=ids, labels=ids, use_cache=False).loss.view(1)


class HeadWithLoss(nn.Module):
    """Returns the summed loss of a head, so that ``nn.DataParallel`` gathers no logits."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(features), labels, reduction="sum").view(1)


def _are_virtual(devices: Devices) -> bool:
    return devices[0].type != "cuda"


def _name_torch_wrapper(devices: Devices) -> str:
    """Return the name of torch's contender, which says so if it runs on stand-ins."""
    if _are_virtual(devices):
        return "nn.DataParallel on Python stand-ins"
    return "nn.DataParallel"


def _wrap_both_ways(
    make_step: Callable[[nn.Module], Work], model: nn.Module, devices: Devices, **options: bool
) -> Contenders:
    """Return the step of ``model`` in our wrapper, which gets ``options``, and in torch's."""
    return {
        OURS: make_step(pydevsync.DataParallel(model, devices, **options)),
        _name_torch_wrapper(devices): make_step(nn.DataParallel(model, devices)),
    }


def _trained_parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _mark_as_changed(parameters: list[Tensor]) -> None:
    """Leave the mark of an optimizer's step on the parameters, without its time."""
    torch.autograd.graph.increment_version(parameters)


def _measure_memory_growth(step: Work) -> Figures:
    """Return what Python and the devices gain over many steps, once their caches are full."""

    def bytes_held_after(steps: int) -> int:
        for _ in range(steps):
            step()
        gc.collect()
        device_bytes = sum(torch.accelerator.memory_allocated(device) for device in accelerators())
        python_bytes, _peak = tracemalloc.get_traced_memory()
        return python_bytes + device_bytes

    tracemalloc.start()
    before = bytes_held_after(steps=100)
    after = bytes_held_after(steps=1000)
    tracemalloc.stop()
    return {"bytes of memory gained in 1000 steps": after - before}


def _make_replication_case(devices: Devices, *, layers: int, weights_change: bool) -> Case:
    model = MostlyIdle(layers).to(devices[0])
    x = torch.randn(16, 8).to(devices[0])
    parameters = list(model.parameters())

    def make_step(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            model.layers[0].zero_grad()
            if weights_change:
                _mark_as_changed(parameters)
            output = wrapper(x)
            output.sum().backward()
            return [output, model.layers[0].weight.grad]

        return step

    weights = "new weights" if weights_change else "the same weights"
    return Case(
        f"a step on {len(devices)} devices, {layers} layers of which one runs, {weights}",
        _wrap_both_ways(make_step, model, devices),
        targets={_name_torch_wrapper(devices): 3} if layers == 200 else {},
        observe=_measure_memory_growth if layers == 2 else None,
    )


def _make_large_weights_case(devices: Devices, *, width: int, is_frozen: bool) -> Case:
    """Return a case whose time goes to moving weights, since each device has only two rows."""
    body = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    body.requires_grad_(not is_frozen)
    model = nn.Sequential(body, nn.Linear(width, 8)).to(devices[0])
    trained = _trained_parameters(model)
    x = torch.randn(2 * len(devices), width).to(devices[0])

    def make_step(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            _mark_as_changed(trained)
            output = wrapper(x)
            first_gradient, *_ = torch.autograd.grad(output.sum(), trained)
            return [output, first_gradient]

        return step

    megabytes = sum(parameter.nbytes for parameter in body.parameters()) / 1e6
    weights = "frozen weights" if is_frozen else "trained weights"
    return Case(
        f"a step on {len(devices)} devices, {megabytes:.0f} MB of {weights}",
        _wrap_both_ways(make_step, model, devices),
    )


def _make_lora_case(devices: Devices, *, width: int, layers: int) -> Case:
    model = LlamaWithAdapters(width, layers).to(devices[0])
    trained = _trained_parameters(model)
    ids = torch.randint(_LLAMA_VOCABULARY, (len(devices), 16)).to(devices[0])
    ddp_bytes = 2 * (len(devices) - 1) * sum(parameter.nbytes for parameter in trained)

    def make_step(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            _mark_as_changed(trained)
            loss = wrapper(ids).mean()
            first_gradient, *_ = torch.autograd.grad(loss, trained)
            return [loss, first_gradient]

        return step

    def count_bytes(work: Work) -> Figures:
        with traffic() as counts:
            work()
        return {OVER_DDP_BYTES: counts.bytes / ddp_bytes}

    case = Case(
        f"a step on {len(devices)} devices, LoRA on a {layers}-layer Llama of width {width}",
        # The output has one row for each chunk, so the check could not match it with one device's.
        _wrap_both_ways(make_step, model, devices, check=False),
    )
    if _are_virtual(devices):
        case.observe = count_bytes
        case.observed_at_most[OVER_DDP_BYTES] = 1.5
    return case


def _make_sync_batch_norm_case(devices: Devices) -> Case:
    layers = [module for _ in range(4) for module in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))]
    model = nn.Sequential(*layers).to(devices[0])
    synchronized_model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    x = torch.randn(16, 8, 4, 4).to(devices[0])

    def make_step(module: nn.Module) -> Work:
        def step() -> list[Tensor]:
            output = module(x)
            output.sin().sum().backward()
            return [output]

        return step

    unsynchronized = f"{_name_torch_wrapper(devices)}, with plain batch norm"
    return Case(
        f"a step on {len(devices)} devices, 4 tiny SyncBatchNorm layers",
        {
            OURS: make_step(pydevsync.DataParallel(synchronized_model, devices)),
            "the model on one device": make_step(model),
            unsynchronized: make_step(nn.DataParallel(model, devices)),
        },
        unchecked=(unsynchronized,),
    )


def _make_check_cost_case(devices: Devices) -> Case:
    """Return a case that shows what ``check=True`` costs once the first call has made the check.

    That call is not timed, since the harness makes it to compare the contenders' results.
    """
    model = nn.Bilinear(8, 8, 8).to(devices[0])
    x = torch.randn(16, 8).to(devices[0])
    with_check = pydevsync.DataParallel(model, devices)
    without_check = pydevsync.DataParallel(model, devices, check=False)
    peer = "the same with check=False"
    return Case(
        "a forward pass of one tiny layer, after the first call",
        {OURS: lambda: with_check(x, x), peer: lambda: without_check(x, x)},
        targets={peer: 0.97},
    )


def _make_memory_balance_case(devices: Devices) -> Case:
    rows = 1024
    classes = 4000
    head = nn.Linear(16, classes).to(devices[0])
    features = torch.randn(rows, 16)
    labels = torch.randint(classes, (rows,)).to(devices[0])
    our_wrapper = pydevsync.DataParallel(head, devices, gather_outputs=False)
    torch_wrapper = nn.DataParallel(head, devices)
    torch_wrapper_with_loss = nn.DataParallel(HeadWithLoss(head), devices)

    def our_loss() -> Tensor:
        return pydevsync.sharded_cross_entropy(our_wrapper(features), labels, dim=0)

    def loss_of_gathered_logits() -> Tensor:
        return F.cross_entropy(torch_wrapper(features.to(devices[0])), labels)

    def loss_inside_the_model() -> Tensor:
        return torch_wrapper_with_loss(features.to(devices[0]), labels).sum() / rows

    def compare_peaks(work: Work) -> Figures:
        first_peak, *other_peaks = measure_accelerator_peaks(work, devices)
        return {"times the others' peak memory on the first device": first_peak / max(other_peaks)}

    torch_name = _name_torch_wrapper(devices)
    return Case(
        f"a step on {len(devices)} devices, a head and its loss, {rows} rows x {classes} classes",
        {
            OURS: with_gradients(our_loss, head.weight),
            torch_name: with_gradients(loss_of_gathered_logits, head.weight),
            f"{torch_name}, with the loss inside the model": with_gradients(
                loss_inside_the_model, head.weight
            ),
        },
        observe=compare_peaks,
    )


def _cases_on_accelerators(config: Config) -> Iterator[Case]:
    devices = accelerators()[:_MAX_DEVICES]
    layer_counts = (200,) if config.quick else (2, 20, 200, 2000)
    for layers in layer_counts:
        yield _make_replication_case(devices, layers=layers, weights_change=True)
    yield _make_replication_case(devices, layers=200, weights_change=False)
    width = 256 if config.quick else 2048
    for is_frozen in (False, True):
        yield _make_large_weights_case(devices, width=width, is_frozen=is_frozen)
    if not missing("transformers"):
        sizes = {"width": 64, "layers": 1} if config.quick else {"width": 256, "layers": 4}
        yield _make_lora_case(devices, **sizes)
    yield _make_sync_batch_norm_case(devices)
    yield _make_check_cost_case(devices)
    yield _make_memory_balance_case(devices)


def _make_fingerprint_case(device: torch.device, *, count: int, elements: int) -> Case:
    weights = [torch.randn(elements, device=device) for _ in range(count)]
    bound = "a sum of each tensor"
    return Case(
        f"fingerprints of {count} tensors of {elements:,} float32 elements",
        {
            OURS: lambda: [backend_for(device).fingerprint_many(weights)],
            "the same in plain torch": lambda: [REFERENCE.fingerprint_many(weights)],
            bound: lambda: [weight.sum() for weight in weights],
        },
        memory_traffic=sum(weight.nbytes for weight in weights),
        tolerance=0,
        unchecked=(bound,),
    )


def cases(config: Config) -> Iterator[Case]:
    elements = 1 << 14 if config.quick else 1 << 22
    yield _make_fingerprint_case(config.device, count=16, elements=elements)
    if has_several_gpus(config):
        yield from _cases_on_accelerators(config)


def virtual_cases(config: Config) -> Iterator[Case]:
    with stock_data_parallel():
        yield from _cases_on_accelerators(config)
