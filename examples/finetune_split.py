"""Fine-tunes distilgpt2, split over two devices, with the labels left on the first one.

It uses two GPUs if there are two, and virtual devices otherwise. The text is Python's own
language reference, which comes with the interpreter.
"""

import argparse
import copy
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pydevsync
from pydevsync.testing import enable_virtual_devices

Loss = Callable[[Tensor, Tensor], Tensor]


def torch_loss(logits: Tensor, labels: Tensor) -> Tensor:
    next_labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1), next_labels.flatten())


def our_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return pydevsync.cross_entropy(logits, labels, class_dim=-1, shift=True)


def logits_of(model: nn.Module, ids: Tensor) -> Tensor:
    """Body, then head, as custom training code does; the logits stay on the head's device."""
    return model.lm_head(model.transformer(ids, use_cache=False).last_hidden_state)


def split(model: nn.Module, first: torch.device, second: torch.device) -> nn.Module:
    blocks = len(model.transformer.h)
    places = {f"transformer.{name}": first for name in ("wte", "wpe", "drop")}
    places |= {f"transformer.h.{i}": first if i < blocks // 2 else second for i in range(blocks)}
    places |= {"transformer.ln_f": second, "lm_head": second}
    return dispatch_model(model, {k: str(v) for k, v in places.items()}, main_device=str(first))


def training_step(model: nn.Module, ids: Tensor, loss_of: Loss) -> float:
    model.zero_grad()
    loss = loss_of(logits_of(model, ids), ids)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=2e-3).step()
    return loss.item()


def speed_up(vocabulary: int, tokens: int) -> str:
    """Times torch's loss and ours on this machine's real hardware."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    logits = torch.randn(1, tokens, vocabulary, device=device, requires_grad=True)
    labels = torch.randint(vocabulary, (1, tokens), device=device)
    times: dict[Loss, list[float]] = {torch_loss: [], our_loss: []}
    for _ in range(4):
        for loss_of, samples in times.items():
            start = time.perf_counter()
            torch.autograd.grad(loss_of(logits, labels), logits)[0][0, 0, 0].item()
            samples.append(time.perf_counter() - start)
    theirs, ours = (statistics.median(samples[1:]) * 1e3 for samples in times.values())
    return (
        f"\nForward plus backward on {device} ({pydevsync.doctor().kernels[str(device)]} kernel), "
        f"{tokens} x {vocabulary} fp32:\n"
        f"  torch {theirs:.1f} ms, pydevsync {ours:.1f} ms: {theirs / ours:.1f}x faster"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    if torch.cuda.device_count() >= 2:
        first, second = torch.device("cuda:0"), torch.device("cuda:1")
    else:
        print("Fewer than two GPUs: using virtual devices (the first run compiles them).")
        first, second = enable_virtual_devices(2)

    # No dropout, so that the two runs can be compared. The head gets its own copy of the embedding,
    # since the two will be on different devices.
    whole = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    whole.lm_head.weight = nn.Parameter(whole.lm_head.weight.detach().clone())
    whole.config.tie_word_embeddings = False
    text = " ".join(topics["execmodel"].split()[:400])
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    ids = ids[0, :128].view(2, 64)
    model = split(copy.deepcopy(whole), first, second)
    home = first if first.type == "cuda" else torch.device("cpu")
    whole.to(home)

    print(f"\nThe logits are on {second} and the labels on {first}. torch's loss says:")
    try:
        torch_loss(logits_of(model, ids.to(first)), ids.to(first))
    except RuntimeError as error:
        print(f"  RuntimeError: {error}")

    kernels = pydevsync.doctor().kernels
    print(f"\npydevsync.cross_entropy, with its {kernels[str(second)]} kernel:")
    print("  step   split, ours   one device, torch")
    for step in range(arguments.steps):
        ours = training_step(model, ids.to(first), our_loss)
        theirs = training_step(whole, ids.to(home), torch_loss)
        print(f"  {step:4}   {ours:11.5f}   {theirs:17.5f}", flush=True)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)

    # Virtual devices hide the real ones, so the timing needs a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(speed_up, whole.config.vocab_size, tokens=2048).result())


if __name__ == "__main__":
    main()
