"""Fine-tunes distilgpt2, split over two devices, with the labels left on the first one.

With two GPUs or more, ``device_map="auto"`` splits it. With none it does so on virtual GPUs, or,
on a build of torch that refuses those, the devices of ``enable_virtual_devices`` get half each. One
GPU shares the model with the CPU. The text is Python's own language reference.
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

Loss = Callable[[Tensor, Tensor], Tensor]
ON_VIRTUAL_GPUS = ["-m", "pydevsync", "run", "--virtual-gpus", "2", "--no-repairs"]


def torch_loss(logits: Tensor, labels: Tensor) -> Tensor:
    next_labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1), next_labels.flatten())


def our_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return pydevsync.cross_entropy(logits, labels, class_dim=-1, shift=True)


def our_inplace_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Nothing else needs the logits, so their gradient may replace them as they are read."""
    return pydevsync.cross_entropy(logits, labels, class_dim=-1, shift=True, inplace="forward")


def choose_python() -> list[str]:
    """Return the command that runs the training: on virtual GPUs, if they are needed and work."""
    if torch.cuda.device_count():
        return [sys.executable]
    print("There is no GPU: using virtual ones (the first run compiles them).", flush=True)
    command = [sys.executable, *ON_VIRTUAL_GPUS]
    if subprocess.run([*command, "-c", "pass"]).returncode == 0:
        return command
    print("Using the devices of enable_virtual_devices instead.", flush=True)
    return [sys.executable]


def choose_devices() -> tuple[torch.device, torch.device]:
    """Return two devices for a machine with fewer than two GPUs."""
    if torch.cuda.device_count():
        return torch.device("cpu"), torch.device("cuda:0")
    first, second = enable_virtual_devices(2)
    return first, second


def logits_of(model: nn.Module, ids: Tensor) -> Tensor:
    """Body, then head, as custom training code does; the logits stay on the head's device."""
    return model.lm_head(model.transformer(ids, use_cache=False).last_hidden_state)


def split_by_hand(model: nn.Module, first: torch.device, second: torch.device) -> nn.Module:
    from accelerate import dispatch_model

    blocks = len(model.transformer.h)
    places = {f"transformer.{name}": first for name in ("wte", "wpe", "drop")}
    places |= {f"transformer.h.{i}": first if i < blocks // 2 else second for i in range(blocks)}
    places |= {"transformer.ln_f": second, "lm_head": second}
    device_map = {name: str(device) for name, device in places.items()}
    return dispatch_model(model, device_map, main_device=str(first))


def split_copy(model: nn.Module) -> nn.Module:
    if torch.cuda.device_count() < 2:
        return split_by_hand(copy.deepcopy(model), *choose_devices())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, device_map="auto")


def training_step(model: nn.Module, ids: Tensor, loss_of: Loss) -> float:
    model.zero_grad()
    loss = loss_of(logits_of(model, ids), ids)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=2e-3).step()
    return loss.item()


def speed_up(vocabulary: int, tokens: int) -> str:
    """Time torch's loss and ours on the real hardware, taking turns with a copy of the logits."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    values = torch.randn(1, tokens, vocabulary, device=device, requires_grad=True)
    labels = torch.randint(vocabulary, (1, tokens), device=device)
    buffer = torch.empty_like(values)
    samples: dict[str, list[float]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def timing(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        torch.get_device_module(device).synchronize()
        samples[name].append(time.perf_counter() - start)

    ours = {"pydevsync": our_loss, 'inplace="forward"': our_inplace_loss}
    for _ in range(7):
        for name, loss_of in {"torch": torch_loss, **ours}.items():
            # Like a layer's output, this copy is no leaf, so a loss may write over it.
            with timing("copy"):
                logits = buffer.detach().copy_(values)
            with timing(name):
                torch.autograd.grad(loss_of(logits, labels), logits)

    # The first two calls of each only warm it up.
    median = {name: statistics.median(times[2:]) * 1e3 for name, times in samples.items()}
    kernel = pydevsync.doctor().kernels[str(device)]
    lines = [f"Forward plus backward on {device} ({kernel} kernel), {tokens} x {vocabulary} fp32:"]
    lines.append(f"  {'a copy of the logits':21} {median['copy']:8.2f} ms")
    for name in ("torch", *ours):
        line = f"  {name:21} {median[name]:8.2f} ms  {median[name] / median['copy']:6.2f} copies"
        if name in ours:
            line += f"  {median['torch'] / median[name]:5.1f}x faster"
        lines.append(line)
    return "\n".join(lines)


def fine_tune(name: str, steps: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # No dropout, so that the two runs can be compared. The head gets its own copy of the embedding,
    # since the two will be on different devices.
    whole = AutoModelForCausalLM.from_pretrained(name).eval()
    whole.lm_head.weight = nn.Parameter(whole.lm_head.weight.detach().clone())
    whole.config.tie_word_embeddings = False
    text = " ".join(topics["execmodel"].split()[:400])
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    ids = ids[0, :128].view(2, 64)
    model = split_copy(whole)
    first = model.transformer.wte.weight.device
    second = model.lm_head.weight.device
    whole_device = second if second.type == "cuda" else torch.device("cpu")
    whole.to(whole_device)

    print(f"\nThe logits are on {second} and the labels on {first}. torch's loss says:")
    try:
        torch_loss(logits_of(model, ids.to(first)), ids.to(first))
    except RuntimeError as error:
        print(f"  RuntimeError: {error}")

    kernels = pydevsync.doctor().kernels
    print(f'\npydevsync.cross_entropy(inplace="forward"), with its {kernels[str(second)]} kernel:')
    print("  step   split, ours   one device, torch")
    for step in range(steps):
        ours = training_step(model, ids.to(first), our_inplace_loss)
        theirs = training_step(whole, ids.to(whole_device), torch_loss)
        print(f"  {step:4}   {ours:11.5f}   {theirs:17.5f}", flush=True)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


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
    print(speed_up(vocabulary=50_257, tokens=2048))


if __name__ == "__main__":
    main()
