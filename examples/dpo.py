"""Direct preference optimization of distilgpt2, with its reference model on another device.

The chosen answer to each prompt is how Python's language reference goes on, and the rejected one
has the same tokens in reverse. With no GPU the devices are virtual, and compute on the CPU. One GPU
takes the policy, and leaves the reference on the CPU.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pydevsync
from pydevsync.testing import enable_virtual_devices

BETA = 0.1
PAIRS_PER_STEP = 4
PROMPT_TOKENS = 16
ANSWER_TOKENS = 16
IGNORE_INDEX = -100


def choose_devices() -> list[torch.device]:
    """Return the policy's device and the reference's."""
    if torch.cuda.device_count() > 1:
        return [torch.device("cuda:0"), torch.device("cuda:1")]
    if torch.cuda.device_count() == 1:
        return [torch.device("cuda:0"), torch.device("cpu")]
    return list(enable_virtual_devices(2))


def load_passages(model_name: str) -> Tensor:
    """Return rows of token ids, each of which is a prompt and its answer."""
    words = " ".join(topics.values()).split()
    ids = AutoTokenizer.from_pretrained(model_name)(" ".join(words), verbose=False).input_ids
    return torch.tensor(ids).unfold(0, size=PROMPT_TOKENS + ANSWER_TOKENS, step=ANSWER_TOKENS)


def make_preference_pairs(passages: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chosen sequences and then the rejected ones, and labels for their answers."""
    prompts, answers = passages.split([PROMPT_TOKENS, ANSWER_TOKENS], dim=1)
    rejected = torch.cat([prompts, answers.flip(1)], dim=1)
    ids = torch.cat([passages, rejected])
    labels = ids.clone()
    labels[:, :PROMPT_TOKENS] = IGNORE_INDEX
    return ids, labels


def score(model: nn.Module, ids: Tensor, labels: Tensor, device: torch.device) -> Tensor:
    """Return the log-probability of each answer, on ``device``. The head skips the prompts."""
    features = model.transformer(ids.to(model.device), use_cache=False).last_hidden_state
    statistics = pydevsync.linear_token_statistics(
        features, model.lm_head.weight, labels, shift=True, output_device=device
    )
    return statistics.log_prob.sum(-1)


def score_with_torch(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    """Return the same from the whole logits, on the model's device."""
    logits = model(ids.to(model.device)).logits[:, :-1].transpose(1, 2)
    next_labels = labels[:, 1:].to(model.device)
    return -F.cross_entropy(logits, next_labels, reduction="none").sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    device, reference_device = choose_devices()
    # As is usual for DPO, there is no dropout.
    policy = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    reference = copy.deepcopy(policy).requires_grad_(False).to(reference_device)
    policy.to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5)
    passages = load_passages(arguments.model)

    print(f"The policy is on {device}, and the reference on {reference_device}.")
    print("  step      loss    margin")
    for step in range(arguments.steps):
        rows = torch.arange(PAIRS_PER_STEP) + step * PAIRS_PER_STEP
        ids, labels = make_preference_pairs(passages[rows])
        with torch.no_grad():
            reference_scores = score(reference, ids, labels, device)
        log_ratios = score(policy, ids, labels, device) - reference_scores
        chosen, rejected = log_ratios.chunk(2)
        margins = BETA * (chosen - rejected)
        loss = -F.logsigmoid(margins).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"  {step:4}   {loss.item():7.4f}   {margins.mean().item():7.4f}", flush=True)

    with torch.no_grad():
        scores = score(policy, ids, labels, device)
        expected_scores = score_with_torch(policy, ids, labels)
    torch.testing.assert_close(scores, expected_scores, rtol=1e-4, atol=0)
    print("The scores are those of plain torch.")


if __name__ == "__main__":
    main()
