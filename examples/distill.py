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
SEQUENCE_LENGTH = 256

# Takes the input and the weight of the student's head, and then those of the teacher's.
Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Run(NamedTuple):
    """What was measured while one student was trained."""

    losses: list[float]
    step_seconds: float
    peak_bytes: list[int]  # on each accelerator


def our_loss(
    features: Tensor, weight: Tensor, teacher_features: Tensor, teacher_weight: Tensor
) -> Tensor:
    """Return the KL divergence. No logits are built, and the operands stay on their devices."""
    return pydevsync.linear_divergence(
        features, weight, teacher_features, teacher_weight, temperature=TEMPERATURE
    )


def torch_loss(
    features: Tensor, weight: Tensor, teacher_features: Tensor, teacher_weight: Tensor
) -> Tensor:
    """Return the same divergence from both models' whole logits, on the student's device."""
    teacher_logits = F.linear(teacher_features, teacher_weight).to(weight.device)
    log_teacher = F.log_softmax(teacher_logits / TEMPERATURE, -1).flatten(0, 1)
    log_student = F.log_softmax(F.linear(features, weight) / TEMPERATURE, -1).flatten(0, 1)
    return F.kl_div(log_student, log_teacher, log_target=True, reduction="batchmean")


def choose_devices() -> list[torch.device]:
    """Return the student's device and the teacher's."""
    if torch.cuda.device_count() > 1:
        return [torch.device("cuda:0"), torch.device("cuda:1")]
    if torch.cuda.device_count() == 1:
        return [torch.device("cuda:0"), torch.device("cpu")]
    return list(enable_virtual_devices(2))


def make_student(vocabulary: int) -> nn.Module:
    """Return the same small GPT-2 each time. It has no dropout, so that two runs can agree."""
    torch.manual_seed(0)
    sizes = {"vocab_size": vocabulary, "n_layer": 2, "n_embd": 256, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def make_batches(model_name: str, steps: int, batch_size: int) -> Tensor:
    """Return token ids, as [steps, batch_size, SEQUENCE_LENGTH]."""
    words = " ".join(topics.values()).split()
    ids = AutoTokenizer.from_pretrained(model_name)(" ".join(words), verbose=False).input_ids
    # A long run goes through the text more than once.
    positions = torch.arange(steps * batch_size * SEQUENCE_LENGTH) % len(ids)
    return torch.tensor(ids)[positions].view(steps, batch_size, SEQUENCE_LENGTH)


def compute_features(model: nn.Module, ids: Tensor) -> Tensor:
    """Run the model without its head, and return what the head would take."""
    return model.transformer(ids.to(model.device), use_cache=False).last_hidden_state


def train(teacher: nn.Module, student_device: torch.device, batches: Tensor, loss_fn: Loss) -> Run:
    """Train a new student, with one step for each batch."""
    student = make_student(teacher.config.vocab_size).to(student_device)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    accelerators = [device for device in (student_device, teacher.device) if device.type != "cpu"]
    for device in accelerators:
        torch.accelerator.reset_peak_memory_stats(device)
    losses = []
    times = []
    for ids in batches:
        start = time.perf_counter()
        with torch.no_grad():
            teacher_features = compute_features(teacher, ids)
        features = compute_features(student, ids)
        loss = loss_fn(features, student.lm_head.weight, teacher_features, teacher.lm_head.weight)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    peaks = [torch.accelerator.max_memory_allocated(device) for device in accelerators]
    return Run(losses, statistics.median(times), peaks)


def compare(our_run: Run, torch_run: Run, student_device: torch.device) -> None:
    """Print both runs, and check that their losses agree."""
    print("  step   pydevsync       torch")
    for step, (loss, expected) in enumerate(zip(our_run.losses, torch_run.losses, strict=True)):
        print(f"  {step:4}   {loss:9.5f}   {expected:9.5f}")
    torch.testing.assert_close(our_run.losses, torch_run.losses, rtol=1e-3, atol=0)
    for name, run in {"pydevsync": our_run, "torch": torch_run}.items():
        peaks = " and ".join(f"{peak / 1e6:.0f} MB" for peak in run.peak_bytes)
        print(f"{name:9}  {run.step_seconds:6.2f} s a step, with a peak of {peaks}")
    speed_up = torch_run.step_seconds / our_run.step_seconds
    share = our_run.peak_bytes[0] / torch_run.peak_bytes[0]
    print(f"That is {speed_up:.1f}x the speed, in {share:.0%} of the memory on {student_device}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--batch", type=int, default=8, help=f"sequences of {SEQUENCE_LENGTH} tokens in a step"
    )
    arguments = parser.parse_args()
    student_device, teacher_device = choose_devices()
    teacher = AutoModelForCausalLM.from_pretrained(arguments.model).to(teacher_device)
    teacher.eval().requires_grad_(False)
    batches = make_batches(arguments.model, arguments.steps, arguments.batch)

    print(f"The student is on {student_device}, and the teacher on {teacher_device}.", flush=True)
    our_run = train(teacher, student_device, batches, our_loss)
    torch_run = train(teacher, student_device, batches, torch_loss)
    compare(our_run, torch_run, student_device)


if __name__ == "__main__":
    main()
