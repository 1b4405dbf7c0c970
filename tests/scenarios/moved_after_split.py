"""Qwen2 with LoRA is split by a device map, then moved with .to() and wrapped in DataParallel."""

import copy
from dataclasses import dataclass

import torch
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import Qwen2Config, Qwen2ForCausalLM

from pydevsync.testing import enable_virtual_devices

enable_virtual_devices(8)


@dataclass
class State:
    embeddings: torch.Tensor
    mask: torch.Tensor


class Policy(nn.Module):
    def __init__(self, language_model, device):
        super().__init__()
        torch.manual_seed(1)
        self.device = device
        language_model.lm_head = nn.Linear(32, 20).to(device)
        self.decoder = get_peft_model(
            language_model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
        )

    def forward(self, state):
        logits = self.decoder(inputs_embeds=state.embeddings).logits.to(self.device)
        return torch.softmax(logits[:, -1] + state.mask, dim=1)


def step(policy, state):
    probabilities = policy(state)
    probabilities[:, 0].log().sum().backward()
    return [probabilities.cpu()] + [p.grad.cpu() for p in policy.parameters() if p.requires_grad]


torch.manual_seed(0)
config = Qwen2Config(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
qwen = Qwen2ForCausalLM(config)
embeddings = torch.randn(6, 5, 32)
mask = torch.zeros(6, 20)
mask[:, 3] = -torch.inf
expected = step(Policy(copy.deepcopy(qwen), "cpu"), State(embeddings, mask))

device_indices = {
    "model.embed_tokens": 0,
    "model.layers.0": 0,
    "model.layers.1": 1,
    "model.norm": 1,
    "model.rotary_emb": 1,
    "lm_head": 1,
}
qwen = dispatch_model(
    qwen, {name: f"virt:{index}" for name, index in device_indices.items()}, main_device="virt:0"
)
wrapped = nn.DataParallel(Policy(qwen, "virt:0").to("virt:0"), device_ids=[0, 1])
actual = step(wrapped.module, State(embeddings.to("virt:0"), mask.to("virt:0")))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
print("ok")
