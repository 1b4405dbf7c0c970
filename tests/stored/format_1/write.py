"""Wrote the files in this folder, with commit c290f30 of pydevsync on the path.

They stand for files that users have kept, so they are never written again. A release that stores
something new adds a folder of its own.
"""

import functools
import inspect
import pickle
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
import uses
from torch import nn
from uses import CLASSES, FEATURES

import pydevsync
import pydevsync.testing
from pydevsync._align.moves import Move
from pydevsync._diagnostics.doctor import Report
from pydevsync._diagnostics.models import Finding, Placement
from pydevsync._parallel.verification import Verification

FOLDER = Path(__file__).parent
CLASS_WEIGHTS = torch.linspace(0.5, 1.5, CLASSES)
OPTIONS = {
    "label_smoothing": 0.1,
    "shift": True,
    "logit_scale": 0.7,
    "softcap": 2.5,
    "z_loss": 0.01,
    "normalizer": 7.0,
}


def save_pickle(value, name):
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def write_losses():
    module = pydevsync.CrossEntropyLoss(
        CLASS_WEIGHTS,
        class_dim=-1,
        inplace=True,
        output_dtype=torch.float64,
        output_device="cpu",
        **OPTIONS,
    )
    partial = functools.partial(pydevsync.cross_entropy, class_dim=-1, **OPTIONS)
    torch.save(module, FOLDER / "loss_module.pt")
    save_pickle(module, "loss_module")
    save_pickle(partial, "loss_partial")
    return {"loss_module": uses.use_loss(module), "loss_partial": uses.use_loss(partial)}


def write_wrappers():
    first, second = pydevsync.testing.enable_virtual_devices(2)
    wrappers = {
        "wrapper_on_cpu": pydevsync.DataParallel(
            nn.Linear(FEATURES, 3), ["cpu", "cpu"], dim=1, scalars="mean", gather_outputs=False
        ),
        "wrapper_on_devices": pydevsync.DataParallel(
            nn.Linear(FEATURES, 3).to(second), [second, first], first, scalars=len
        ),
    }
    pydevsync.install()
    wrappers["wrapper_under_install"] = nn.DataParallel(nn.Linear(FEATURES, 3).to(first), [0, 1])
    for name, wrapper in wrappers.items():
        torch.save(wrapper, FOLDER / f"{name}.pt")
    pydevsync.uninstall()
    return {name: uses.use_wrapper(wrapper) for name, wrapper in wrappers.items()}


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=CLASSES,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    return transformers.LlamaForCausalLM(config).train()


def write_models():
    own_forward = language_model()
    own_forward.forward = functools.partial(type(own_forward).forward, own_forward)
    own_loss = pydevsync.patch_transformers(language_model())
    own_loss.loss_function = own_loss.loss_function
    models = {
        "model_unpatched": language_model(),
        "model_patched": pydevsync.patch_transformers(language_model()),
        "model_fused": pydevsync.patch_transformers(language_model(), fuse_head=True),
        "model_own_forward": pydevsync.patch_transformers(own_forward, fuse_head=True),
        "model_own_loss_function": own_loss,
    }
    for name, model in models.items():
        torch.save(model, FOLDER / f"{name}.pt")
    return {name: uses.use_language_model(model) for name, model in models.items()}


def write_records():
    """The records are made directly, since real ones would name this machine's paths."""
    finding = Finding("idle-devices", "virt:1 holds nothing.", "Split the model.")
    placement = Placement(["body", "head"], 4096)
    records = {
        "split": pydevsync.Split(torch.arange(6.0).view(2, 3), 1),
        "replicated": pydevsync.Replicated([1, 2]),
        "verification": Verification(["output: differs by 0.5"], "dropout"),
        "move": Move("train.py", 12, "add", "cpu", "virt:0", 3, 108),
        "finding": finding,
        "placement": placement,
        "report": Report(
            build={"torch": "2.13.0"},
            kernels={"cpu": "avx2"},
            peers={"virt:0 to virt:1": "direct"},
            model={"virt:0": placement},
            findings=[finding],
        ),
    }
    save_pickle(records, "records")


def write_public_names():
    modules = [pydevsync, pydevsync.comm, pydevsync.distributed, pydevsync.testing]
    names = {}
    for module in modules:
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                names[module.__name__, name] = getattr(module, name)
    save_pickle(names, "public_names")


class Loss(nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function = function
        self.register_buffer("weight", options.pop("weight", None))
        self.options = options

    def forward(self, input, target):
        return self.function(input, target, weight=self.weight, **self.options)


class HeadLoss(Loss):
    def __init__(self, **options):
        super().__init__(pydevsync.linear_cross_entropy, **options)
        self.head = nn.Linear(FEATURES, CLASSES)

    def forward(self, input, target):
        return self.function(
            input,
            self.head.weight,
            target,
            linear_bias=self.head.bias,
            weight=self.weight,
            **self.options,
        )


def torch_loss(input, target, **options):
    return F.cross_entropy(input.flatten(0, 1), target.flatten(), **options)


def sharded_loss(input, target, *, dim, **options):
    shards = input.tensor_split(2, dim)
    return pydevsync.sharded_cross_entropy(shards, target, dim=dim, class_dim=-1, **options)


def write_programs():
    plain_loss = functools.partial(pydevsync.cross_entropy, class_dim=-1)
    options = {"weight": CLASS_WEIGHTS, **OPTIONS}
    modules = {
        "torch_labels": Loss(torch_loss, weight=CLASS_WEIGHTS),
        "plain_labels": Loss(plain_loss),
        "plain_soft_targets": Loss(plain_loss, reduction="sum"),
        "plain_options": Loss(plain_loss, **options),
        "plain_unreduced": Loss(plain_loss, reduction="none", inplace=True),
        "class_shards_options": Loss(sharded_loss, dim=-1, **options),
        "class_shards_soft_targets": Loss(sharded_loss, dim=-1),
        "batch_shards_labels": Loss(sharded_loss, dim=0),
        "batch_shards_options": Loss(sharded_loss, dim=0, **options),
        "linear_labels": HeadLoss(),
        "linear_soft_targets": HeadLoss(),
        "linear_options": HeadLoss(**options),
        "linear_unreduced": HeadLoss(reduction="none", skip_ignored=False),
    }
    results = {}
    for name, module in modules.items():
        inputs = uses.program_inputs(name)
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, FOLDER / f"{name}.pt2")
        results[name] = uses.use_program(program, name)
        torch.testing.assert_close(results[name], module(*inputs).detach())
    return results


def main():
    torch.manual_seed(0)
    results = write_wrappers()  # first, since virtual devices must precede any backward pass
    results |= write_losses()
    results |= write_models()
    results |= write_programs()
    write_records()
    write_public_names()
    torch.save(results, FOLDER / "results.pt")


if __name__ == "__main__":
    main()
