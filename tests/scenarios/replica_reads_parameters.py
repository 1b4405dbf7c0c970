"""A trainer calls replicate and parallel_apply itself; the model reads next(self.parameters())."""

import copy

import torch
from torch import nn
from torch.nn.parallel import parallel_apply, replicate

from pydevsync.comm import gather
from pydevsync.testing import enable_virtual_devices

enable_virtual_devices(3)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.out = nn.Linear(16, 5)

    def forward(self, tokens, tags, metadata):
        mask = (tokens["ids"] > 0).to(dtype=next(self.parameters()).dtype)
        logits = self.out(self.embed(tokens["ids"]) * mask[..., None])
        return {
            "loss": nn.functional.cross_entropy(logits.transpose(1, 2), tags),
            "seen": len(metadata),
        }


def batch(seed, device):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(50, (3, 7), generator=generator).to(device)
    tags = torch.randint(5, (3, 7), generator=generator).to(device)
    return {"tokens": {"ids": ids}, "tags": tags, "metadata": [{"text": "a sentence"}] * 3}


torch.manual_seed(0)
model = Tagger()
device_ids = [0, 1, 2]
reference = copy.deepcopy(model)
torch.stack([reference(**batch(i, "cpu"))["loss"] for i in device_ids]).mean().backward()

replicas = replicate(model.to("virt:0"), device_ids)
outputs = parallel_apply(
    replicas, [()] * 3, [batch(i, f"virt:{i}") for i in device_ids], device_ids
)
assert [out["loss"].device.index for out in outputs] == device_ids
gather([out["loss"].unsqueeze(0) for out in outputs], 0, 0).mean().backward()
torch.testing.assert_close(
    [p.grad.cpu() for p in model.parameters()], [p.grad for p in reference.parameters()]
)
print("ok")
