"""Distils distilgpt2 into a smaller student, with the two models on different devices.

It trains twice, with ``linear_divergence`` and with plain torch, and compares their losses, speed
and memory. With no GPU the devices are virtual, and compute on the CPU. One GPU takes the student,
and leaves the teacher on the CPU. The text is Python's own language reference.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import pydevsync
from pydevsync.testing import enable_virtual_devices

TEMPERATURE = 2.0
Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # of a step
    peak_bytes: list[int]  # on each accelerator


def our_loss(
    features: Tensor, weight: Tensor, teacher_features: Tensor, teacher_weight: Tensor
) -> Tensor:
    """Neither model's logits are built, and the operands stay on their own devices."""
    return pydevsync.linear_divergence(
        features, weight, teacher_features, teacher_weight, temperature=TEMPERATURE
    )


def torch_loss(
    features: Tensor, weight: Tensor, teacher_features: Tensor, teacher_weight: Tensor
) -> Tensor:
    teacher_logits = F.linear(teacher_features, teacher_weight).to(weight.device)
    log_q = F.log_softmax(teacher_logits / TEMPERATURE, -1).flatten(0, 1)
    log_p = F.log_softmax(F.linear(features, weight) / TEMPERATURE, -1).flatten(0, 1)
    return F.kl_div(log_p, log_q, log_target=True, reduction="batchmean")


def choose_devices() -> list[torch.device]:
    """Return the student's device and the teacher's."""
    if torch.cuda.device_count() > 1:
        return [torch.device("cuda:0"), torch.device("cuda:1")]
    if torch.cuda.device_count():
        return [torch.device("cuda:0"), torch.device("cpu")]
    return list(enable_virtual_devices(2))


def new_student(vocabulary: int) -> nn.Module:
    """Return the same small GPT-2 each time. It has no dropout, so that two runs can agree."""
    torch.manual_seed(0)
    sizes = {"vocab_size": vocabulary, "n_layer": 2, "n_embd": 256, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def features_of(model: nn.Module, ids: Tensor) -> Tensor:
    return model.transformer(ids.to(model.device), use_cache=False).last_hidden_state


def train(teacher: nn.Module, device: torch.device, batches: Tensor, loss_of: Loss) -> Run:
    student = new_student(teacher.config.vocab_size).to(device)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    accelerators = [each for each in (device, teacher.device) if each.type != "cpu"]
    for accelerator in accelerators:
        torch.accelerator.reset_peak_memory_stats(accelerator)
    losses = []
    times = []
    for ids in batches:
        start = time.perf_counter()
        with torch.no_grad():
            teacher_features = features_of(teacher, ids)
        features = features_of(student, ids)
        loss = loss_of(features, student.lm_head.weight, teacher_features, teacher.lm_head.weight)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    peaks = [torch.accelerator.max_memory_allocated(each) for each in accelerators]
    return Run(losses, statistics.median(times), peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=8, help="sequences of 256 tokens in a step")
    arguments = parser.parse_args()
    device, teacher_device = choose_devices()
    teacher = AutoModelForCausalLM.from_pretrained(arguments.model).to(teacher_device)
    teacher.eval().requires_grad_(False)
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    # A long run goes through the text more than once.
    places = torch.arange(arguments.steps * arguments.batch * 256) % len(ids)
    batches = torch.tensor(ids)[places].view(arguments.steps, arguments.batch, 256)

    print(f"The student is on {device}, and the teacher on {teacher_device}.", flush=True)
    ours = train(teacher, device, batches, our_loss)
    theirs = train(teacher, device, batches, torch_loss)
    print("  step   pydevsync       torch")
    for step, (our, their) in enumerate(zip(ours.losses, theirs.losses, strict=True)):
        print(f"  {step:4}   {our:9.5f}   {their:9.5f}")
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=1e-3, atol=0)
    for name, run in {"pydevsync": ours, "torch": theirs}.items():
        peaks = " and ".join(f"{peak / 1e6:.0f} MB" for peak in run.peak_bytes)
        print(f"{name:9}  {run.seconds:6.2f} s a step, with a peak of {peaks}")
    speed_up = theirs.seconds / ours.seconds
    share = ours.peak_bytes[0] / theirs.peak_bytes[0]
    print(f"That is {speed_up:.1f}x the speed, in {share:.0%} of the memory on {device}.")


if __name__ == "__main__":
    main()
