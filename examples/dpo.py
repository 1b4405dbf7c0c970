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
PAIRS, PROMPT_TOKENS, ANSWER_TOKENS = 4, 16, 16


def choose_devices() -> list[torch.device]:
    """Return the policy's device and the reference's."""
    if not torch.cuda.device_count():
        return list(enable_virtual_devices(2))
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    return [torch.device("cuda:0"), torch.device(second)]


def preference_pairs(passages: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chosen sequences and then the rejected ones, and labels for their answers."""
    prompts, answers = passages.split([PROMPT_TOKENS, ANSWER_TOKENS], dim=1)
    ids = torch.cat([passages, torch.cat([prompts, answers.flip(1)], dim=1)])
    labels = ids.clone()
    labels[:, :PROMPT_TOKENS] = -100
    return ids, labels


def score(model: nn.Module, ids: Tensor, labels: Tensor, device: torch.device) -> Tensor:
    """Return the log-probability of each answer on ``device``. The prompts cost no products."""
    features = model.transformer(ids.to(model.device), use_cache=False).last_hidden_state
    found = pydevsync.linear_token_statistics(
        features, model.lm_head.weight, labels, shift=True, output_device=device
    )
    return found.log_prob.sum(-1)


def torch_score(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    logits = model(ids.to(model.device)).logits[:, :-1].transpose(1, 2)
    return -F.cross_entropy(logits, labels[:, 1:].to(model.device), reduction="none").sum(-1)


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
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    passages = torch.tensor(tokens).unfold(0, PROMPT_TOKENS + ANSWER_TOKENS, ANSWER_TOKENS)

    print(f"The policy is on {device}, and the reference on {reference_device}.")
    print("  step      loss    margin")
    for step in range(arguments.steps):
        ids, labels = preference_pairs(passages[torch.arange(PAIRS) + step * PAIRS])
        with torch.no_grad():
            reference_scores = score(reference, ids, labels, device)
        chosen, rejected = (score(policy, ids, labels, device) - reference_scores).chunk(2)
        margins = BETA * (chosen - rejected)
        loss = -F.logsigmoid(margins).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"  {step:4}   {loss.item():7.4f}   {margins.mean().item():7.4f}", flush=True)

    with torch.no_grad():
        scores = score(policy, ids, labels, device)
        torch.testing.assert_close(scores, torch_score(policy, ids, labels), rtol=1e-4, atol=0)
    print("The scores are those of plain torch.")


if __name__ == "__main__":
    main()
