"""A split model whose own code takes the loss: logits on the last device, labels on the first."""

import copy

import torch
from accelerate import dispatch_model
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

from pydevsync.testing import enable_virtual_devices

enable_virtual_devices(8)


class RemoteModel(nn.Module):
    """Stands for model code that is downloaded with the weights, which its user cannot edit."""

    def __init__(self):
        super().__init__()
        config = T5Config(
            vocab_size=211, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0
        )
        self.body = T5ForConditionalGeneration(config).encoder
        self.head = nn.Linear(32, 211)

    def forward(self, input_ids, labels):
        logits = self.head(self.body(input_ids=input_ids).last_hidden_state)
        return nn.CrossEntropyLoss()(logits.reshape(-1, 211), labels.view(-1))


def train(model, ids, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(ids, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


torch.manual_seed(0)
model = RemoteModel()
ids = torch.randint(211, (4, 9))
labels = torch.randint(211, (4, 9))
labels[:, -2:] = -100
expected = train(copy.deepcopy(model), ids, labels)
split = dispatch_model(model, {"body": "virt:0", "head": "virt:7"}, main_device="virt:0")
torch.testing.assert_close(
    train(split, ids.to("virt:0"), labels.to("virt:0")), expected, rtol=1e-4, atol=1e-4
)
assert model.head.weight.device == torch.device("virt:7")
print("ok")
