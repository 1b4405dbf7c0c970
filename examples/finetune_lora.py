"""Fine-tunes distilgpt2 with LoRA on four devices, through DataParallel, and counts a step's bytes.

With fewer than four GPUs it runs on virtual ones, which also count what passes between them. The
text is Python's own language reference. It needs peft.
"""

import argparse
import contextlib
import copy
import subprocess
import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import pydevsync
from pydevsync.testing import enable_virtual_devices, traffic

DEVICES = 4
ON_VIRTUAL_GPUS = ["-m", "pydevsync", "run", "--virtual-gpus", str(DEVICES), "--no-repairs"]


class WithLoss(nn.Module):
    """Returns only the loss, so that the logits stay on their devices."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def choose_python() -> list[str]:
    """Return the command that runs the training: on virtual GPUs, if they are needed and work."""
    # Virtual GPUs need a CPU build of torch.
    if torch.cuda.device_count() > 0 or torch.version.cuda is not None:
        return [sys.executable]
    print("There is no GPU: using virtual ones (the first run compiles them).", flush=True)
    return [sys.executable, *ON_VIRTUAL_GPUS]


def choose_devices() -> list[torch.device]:
    if torch.cuda.device_count() >= DEVICES:
        return [torch.device("cuda", index) for index in range(DEVICES)]
    return list(enable_virtual_devices(DEVICES))


def load_model_and_batch(name: str) -> tuple[nn.Module, Tensor]:
    """Return the model with its adapters, and a batch. Without dropout, runs can be compared."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    adapters = LoraConfig(r=8, target_modules=["c_attn"], lora_dropout=0.0, fan_in_fan_out=True)
    text = " ".join(topics["execmodel"].split()[:400])
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return WithLoss(get_peft_model(model, adapters)).train(), ids[0, :128].view(8, 16)


def make_training_step(model: nn.Module, ids: Tensor) -> Callable[[], float]:
    """Return a function that trains the model for a step, and returns the loss."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-3)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(ids).mean()  # there is one for each device, and the chunks are of one size
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def measure_bytes(step: Callable[[], float]) -> int | None:
    """Return the bytes that a step copies between devices, or None if these are real ones."""
    with contextlib.ExitStack() as stack:
        try:
            counts = stack.enter_context(traffic())
        except RuntimeError:  # only virtual devices can count
            return None
        step()
    return counts.bytes


def print_bytes(model: nn.Module, our_bytes: int | None, torch_bytes: int | None) -> None:
    """Print each wrapper's bytes. Where none were measured, compute them from the model's size."""
    all_bytes = sum(weight.nbytes for weight in model.parameters())
    trained_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    # DDP's ring all-reduce carries the gradients to and from all devices but one.
    ddp_bytes = 2 * (DEVICES - 1) * trained_bytes
    # torch's class sends every weight, and a frozen one returns a gradient of zeros.
    replication_bytes = 2 * (DEVICES - 1) * all_bytes

    def print_row(name: str, *, measured: int | None, computed: int) -> None:
        count = computed if measured is None else measured
        source = "computed" if measured is None else "measured on virtual devices"
        print(f"  {name:23} {count:15,}  {count / ddp_bytes:7.2f}x DDP  {source}")

    print(
        f"\nBytes between devices in a step. Of {all_bytes:,} bytes, {trained_bytes:,} are trained."
    )
    print_row("pydevsync.DataParallel", measured=our_bytes, computed=ddp_bytes)
    print_row("torch.nn.DataParallel", measured=torch_bytes, computed=replication_bytes)
    print_row("DistributedDataParallel", measured=None, computed=ddp_bytes)


def fine_tune(name: str, steps: int) -> None:
    """Train on all devices and on one, check that the losses agree, and count a step's bytes."""
    devices = choose_devices()
    model, ids = load_model_and_batch(name)
    model.to(devices[0])
    ids = ids.to(devices[0])
    reference_step = make_training_step(copy.deepcopy(model), ids)
    parallel_step = make_training_step(pydevsync.DataParallel(model, devices), ids)

    print(f"\nLoRA on {', '.join(map(str, devices))}:")
    print("  step   DataParallel   one device")
    for step in range(steps):
        loss = parallel_step()
        expected = reference_step()
        print(f"  {step:4}   {loss:12.5f}   {expected:10.5f}", flush=True)
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)

    our_bytes = measure_bytes(parallel_step)
    del parallel_step, reference_step  # their copies of the weights go with them
    torch_bytes = None
    if devices[0].type == "cuda":  # torch's class runs on nothing else
        torch_bytes = measure_bytes(make_training_step(nn.DataParallel(model, devices), ids))
    print_bytes(model, our_bytes, torch_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--steps", type=int, default=5, help="at least 1")
    parser.add_argument("--train-only", action="store_true", help="train in this process")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.train_only:
        fine_tune(arguments.model, arguments.steps)
    else:
        # Virtual GPUs must be set up before torch is imported, so they need a new process.
        subprocess.run([*choose_python(), __file__, "--train-only", *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
