"""A model whose forward pass is any function, for the tests of DataParallel's trial."""

import copy

import torch
from torch import nn

import pydevsync
from pydevsync import DataParallel

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5, "check_device": False, "check_dtype": False}
# The rows of each call of a FunctionModel. A trial does not undo what a method writes to a global
# variable, so its own runs are listed too.
FORWARD_ROWS = []


class FunctionModel(nn.Module):
    """Its forward pass is ``forward_fn(layer, ...)``, and appends its rows to ``FORWARD_ROWS``."""

    def __init__(self, forward_fn, layer=None):
        super().__init__()
        self.layer = nn.Linear(4, 4) if layer is None else layer
        self.forward_fn = forward_fn

    def forward(self, *args, **kwargs):
        first_argument, *_ = (*args, *kwargs.values())
        FORWARD_ROWS.append(len(first_argument))
        return self.forward_fn(self.layer, *args, **kwargs)


def in_float64(model, *args):
    """Return the output of a copy of the model, on the CPU and in float64."""
    return copy.deepcopy(model).cpu().double()(*pydevsync.migrate(args, "cpu", dtype=torch.float64))


def assert_as_on_one_device(wrapped, *args):
    torch.testing.assert_close(wrapped(*args), in_float64(wrapped.module, *args), **TOLERANCES)


def wrap(devices, forward_fn, count=2, layer=None, **options):
    """Return a FunctionModel in a DataParallel over ``count`` devices."""
    return DataParallel(FunctionModel(forward_fn, layer).to(devices[0]), devices[:count], **options)


def retrieval(layer, queries, passages):
    """Return a loss for which each query needs its own group of passages."""
    scores = (layer(queries)[:, None] * layer(passages).view(len(queries), -1, 4)).sum(-1)
    return -scores.log_softmax(1)[:, 0].mean()
