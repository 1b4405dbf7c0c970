"""One module for each family of benchmarks, and the helpers that they share.

A family's module has a generator of cases for each kind of process that it needs, such as ``cases``
or ``virtual_cases``; ``PROCESSES`` in run.py lists them. sharded_loss.py is a short one to read
first. A family whose cases belong to groups sets ``HAS_GROUPS``, so that ``--group`` skips the
others.

A family's docstring is printed above its table, and so are the names of its cases, contenders and
figures. Write them in Markdown, for a user who has not seen the code, and keep targets out of them.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
import torch
from case import Config, Figures, Work
from torch import Tensor, nn

import pydevsync
from pydevsync.testing import traffic

IGNORE_INDEX = -100
GPT2_VOCABULARY = 50_257
LLAMA3_VOCABULARY = 128_256

# Contenders that several families have.
EAGER = "eager torch"
COMPILED = "torch.compile"
LIGER = "Liger"
FLATTENED = "one flattened buffer"

BYTES_MOVED = "bytes between devices"

_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def missing(*packages: str) -> str | None:
    """Return a reason that names the first package that is not installed, or None if all are."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    return None


def if_installed(work: Work, *packages: str) -> Work | str:
    """Return a peer's work, or the reason to skip it if one of its packages is not installed."""
    reason = missing(*packages)
    return work if reason is None else reason


def if_liger_runs(work: Work, device: torch.device) -> Work | str:
    """Return Liger's work, or the reason why it cannot run on ``device``."""
    if device.type != "cuda":
        return "needs a GPU"
    return if_installed(work, "liger_kernel")


def has_virtual_gpus() -> bool:
    """Return whether virtual GPUs can run, which they do only on a CPU build of torch."""
    return torch.version.cuda is None and torch.version.hip is None


def has_several_gpus(config: Config) -> bool:
    """Return whether the run is on a GPU, and the machine has at least one more."""
    return config.device.type == "cuda" and torch.cuda.device_count() > 1


def free_bytes(device: torch.device) -> int:
    """Return how much more memory could be allocated on a GPU, or on the host."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _total = torch.cuda.mem_get_info(device)
        return free
    return psutil.virtual_memory().available


def describe_size(sizes: Sequence[int], dtype: torch.dtype) -> str:
    """Return the part of a case's name that gives its size, such as "2048 x 50257 bf16"."""
    return f"{' x '.join(map(str, sizes))} {_DTYPE_NAMES[dtype]}"


def make_vector(mebibytes: int, device: torch.device | None = None) -> Tensor:
    """Return a random float32 vector of this many MiB."""
    return torch.rand((mebibytes << 20) // torch.float32.itemsize, device=device)


def count_transfers(work: Work) -> Figures:
    """Run ``work``, and return what it sends between virtual devices."""
    with traffic() as counts:
        work()
    return {
        "copies between devices": counts.copies,
        BYTES_MOVED: counts.bytes,
        "waits of the host": counts.host_waits,
    }


def with_gradients(compute_loss: Callable[[], Tensor], *inputs: Tensor) -> Work:
    """Return work that gives the loss, and its gradient for each of ``inputs``."""

    def work() -> tuple[Tensor, ...]:
        loss = compute_loss()
        return loss, *torch.autograd.grad(loss, inputs)

    return work


def with_compiler(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile ``function`` for the sizes of its first call, and forget earlier cases' graphs."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def under_install(work: Work) -> Work:
    """Return ``work`` under ``pydevsync.install``. The time of installing counts against us."""

    def run() -> object:
        pydevsync.install()
        try:
            return work()
        finally:
            pydevsync.uninstall()

    return run


class Gpt2Step(NamedTuple):
    """A model, and its forward and backward pass on a fixed batch."""

    model: nn.Module
    run: Work


def _gpt2_sequence_length(config: Config) -> int:
    return 16 if config.quick else 128


def describe_gpt2_step(config: Config) -> str:
    """Return the start of the name of a case that uses ``make_gpt2_step``."""
    model_name = "tiny GPT-2" if config.quick else "distilgpt2"
    return f"a {model_name} step of 4 x {_gpt2_sequence_length(config)} tokens"


def make_gpt2_step(config: Config) -> Gpt2Step:
    """Return a model of distilgpt2's shape with random weights and no dropout, and its step.

    Half of the labels are ignored. In a quick run the model is far smaller.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 24} if config.quick else {"n_layer": 6}
    model_config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = GPT2LMHeadModel(model_config).to(config.device).train()
    model.loss_type = "ForCausalLM"
    length = _gpt2_sequence_length(config)
    ids = torch.randint(model_config.vocab_size, (4, length)).to(config.device)
    labels = ids.clone()
    labels[:, : length // 2] = IGNORE_INDEX

    def step() -> tuple[Tensor, Tensor]:
        model.zero_grad()
        loss = model(ids, labels=labels).loss
        loss.backward()
        return loss, model.transformer.wpe.weight.grad

    return Gpt2Step(model, step)
