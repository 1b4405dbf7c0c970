"""Fine-tunes distilgpt2, split over two devices, with the labels left on the first one.

With two GPUs or more, ``device_map="auto"`` splits it. With none it does so on virtual GPUs, or,
on a build of torch that refuses those, the devices of ``enable_virtual_devices`` get half each. One
GPU shares the model with the CPU. The text is Python's own language reference.

It shows the error of torch's loss, trains with ours instead, and then times the two.
"""

import argparse
import collections
import contextlib
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pydevsync
from pydevsync.testing import enable_virtual_devices

# Takes logits and labels.
Loss = Callable[[Tensor, Tensor], Tensor]

WARM_UP_ROUNDS = 2
TIMED_ROUNDS = 5
ON_VIRTUAL_GPUS = ["-m", "pydevsync", "run", "--virtual-gpus", "2", "--no-repairs"]


def torch_loss(logits: Tensor, labels: Tensor) -> Tensor:
    next_labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1), next_labels.flatten())


def our_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return pydevsync.cross_entropy(logits, labels, class_dim=-1, shift=True)


def our_inplace_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return our loss, and write the gradient over the logits, which nothing else needs."""
    return pydevsync.cross_entropy(logits, labels, class_dim=-1, shift=True, inplace="forward")


def choose_python() -> list[str]:
    """Return the command that runs the training: on virtual GPUs, if they are needed and work."""
    if torch.cuda.device_count() > 0:
        return [sys.executable]
    print("There is no GPU: using virtual ones (the first run compiles them).", flush=True)
    command = [sys.executable, *ON_VIRTUAL_GPUS]
    if subprocess.run([*command, "-c", "pass"]).returncode == 0:
        return command
    print("Using the devices of enable_virtual_devices instead.", flush=True)
    return [sys.executable]


def choose_devices() -> tuple[torch.device, torch.device]:
    """Return two devices for a machine with fewer than two GPUs."""
    if torch.cuda.device_count() > 0:
        return torch.device("cpu"), torch.device("cuda:0")
    first, second = enable_virtual_devices(2)
    return first, second


def compute_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """Run the body and then the head, as custom code does. The logits stay on the head's device."""
    return model.lm_head(model.transformer(ids, use_cache=False).last_hidden_state)


def split_by_hand(model: nn.Module, first: torch.device, second: torch.device) -> nn.Module:
    """Put the embeddings and half of the blocks on the first device, and the rest on the second."""
    from accelerate import dispatch_model

    blocks = [f"transformer.h.{index}" for index in range(len(model.transformer.h))]
    half = len(blocks) // 2
    first_modules = ["transformer.wte", "transformer.wpe", "transformer.drop", *blocks[:half]]
    second_modules = [*blocks[half:], "transformer.ln_f", "lm_head"]
    device_map = dict.fromkeys(first_modules, str(first))
    device_map |= dict.fromkeys(second_modules, str(second))
    return dispatch_model(model, device_map, main_device=str(first))


def make_split_copy(model: nn.Module) -> nn.Module:
    if torch.cuda.device_count() < 2:
        first, second = choose_devices()
        return split_by_hand(copy.deepcopy(model), first, second)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, device_map="auto")


def take_step(model: nn.Module, ids: Tensor, loss_fn: Loss) -> float:
    """Train the model for one step, and return the loss."""
    model.zero_grad()
    loss = loss_fn(compute_logits(model, ids), ids)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=2e-3).step()
    return loss.item()


def load_model_and_batch(name: str) -> tuple[nn.Module, Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # There is no dropout, so that the two runs can be compared.
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    # The head gets its own copy of the embedding, since the two will be on different devices.
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    text = " ".join(topics["execmodel"].split()[:400])
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return model, ids[0, :128].view(2, 64)


def fine_tune(name: str, steps: int) -> None:
    """Train the split model with our loss, beside the whole model on one device with torch's."""
    reference, ids = load_model_and_batch(name)
    model = make_split_copy(reference)
    labels_device = model.transformer.wte.weight.device
    logits_device = model.lm_head.weight.device
    reference_device = logits_device if logits_device.type == "cuda" else torch.device("cpu")
    reference.to(reference_device)
    reference_ids = ids.to(reference_device)
    ids = ids.to(labels_device)

    print(
        f"\nThe logits are on {logits_device} and the labels on {labels_device}. torch's loss says:"
    )
    try:
        torch_loss(compute_logits(model, ids), ids)
    except RuntimeError as error:
        print(f"  RuntimeError: {error}")

    kernel = pydevsync.doctor().kernels[str(logits_device)]
    print(f'\npydevsync.cross_entropy(inplace="forward"), with its {kernel} kernel:')
    print("  step   split, ours   one device, torch")
    for step in range(steps):
        loss = take_step(model, ids, our_inplace_loss)
        expected = take_step(reference, reference_ids, torch_loss)
        print(f"  {step:4}   {loss:11.5f}   {expected:17.5f}", flush=True)
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)


def time_losses(
    losses: dict[str, Loss], device: torch.device, tokens: int, vocabulary: int
) -> dict[str, float]:
    """Return the milliseconds of each loss, forward plus backward, and of a "copy" of the logits.

    They take turns, so that other load on the machine affects all alike.
    """
    values = torch.randn(1, tokens, vocabulary, device=device, requires_grad=True)
    labels = torch.randint(vocabulary, (1, tokens), device=device)
    buffer = torch.empty_like(values)
    samples: dict[str, list[float]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def timing(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        torch.get_device_module(device).synchronize()
        samples[name].append(1e3 * (time.perf_counter() - start))

    for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS):
        for name, loss_fn in losses.items():
            # Like a layer's output, this copy is no leaf, so a loss may write over it.
            with timing("copy"):
                logits = buffer.detach().copy_(values)
            with timing(name):
                torch.autograd.grad(loss_fn(logits, labels), logits)
    return {name: statistics.median(times[WARM_UP_ROUNDS:]) for name, times in samples.items()}


def print_speed(tokens: int, vocabulary: int) -> None:
    """Time torch's loss and ours on the real hardware, and print the table."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    losses = {"torch": torch_loss, "pydevsync": our_loss, 'inplace="forward"': our_inplace_loss}
    times = time_losses(losses, device, tokens, vocabulary)

    kernel = pydevsync.doctor().kernels[str(device)]
    print(f"Forward plus backward on {device} ({kernel} kernel), {tokens} x {vocabulary} fp32:")
    print(f"  {'a copy of the logits':21} {times['copy']:8.2f} ms")
    for name in losses:
        line = f"  {name:21} {times[name]:8.2f} ms  {times[name] / times['copy']:6.2f} copies"
        if name != "torch":
            line += f"  {times['torch'] / times[name]:5.1f}x faster"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--train-only", action="store_true", help="train in this process, and end")
    arguments = parser.parse_args()
    if arguments.train_only:
        fine_tune(arguments.model, arguments.steps)
        return

    # The training gets a process of its own, since virtual devices would hide the real hardware.
    subprocess.run([*choose_python(), __file__, "--train-only", *sys.argv[1:]], check=True)
    print()
    print_speed(tokens=2048, vocabulary=50_257)


if __name__ == "__main__":
    main()
