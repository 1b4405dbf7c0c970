"""Runs the samples of torch's catalogue of modules in stock torch and under ``install``.

    python tests/cases/catalogue.py [--samples N] [--modules NAME ...] [--forms FORM ...]

It prints each difference, then the counts as JSON, and exits with 1 if there was a difference.
Importing the catalogue freezes torch's global flags, so this needs a process of its own.
"""

import argparse
import collections
import contextlib
import copy
import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import pydevsync


def scripted(module):
    # TorchScript would reuse what it compiled for the other side.
    torch.jit._recursive.concrete_type_store = torch.jit._recursive.ConcreteTypeStore()
    torch.jit._state._jit_caching_layer.clear()
    return torch.jit.script(module)


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def on_meta(module):
    return module.to("meta")


FORMS = {
    "eager": lambda module: module,
    "scripted": scripted,
    "compiled": compiled,
    "meta": on_meta,
}
if not hasattr(torch.jit, "script"):
    del FORMS["scripted"]


def copied(arguments):
    """Return new leaves. Attention has a fast path only if its inputs are one tensor."""
    copies = {}

    def copy_of(tensor):
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copy_of, arguments)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome(info, sample, form, training):
    """Return the outputs, the state and the gradients of one call, and the next random number."""
    torch.manual_seed(0)
    constructor = copy.deepcopy(sample.constructor_input)
    module = info.module_cls(*constructor.args, **constructor.kwargs)
    module.to(torch.float64).train(training)
    args, kwargs = copied((sample.forward_input.args, sample.forward_input.kwargs))
    with torch.set_grad_enabled(training):
        outputs = tensors_in(FORMS[form](module)(*args, **kwargs))
    differentiable = [output for output in outputs if output.requires_grad]
    if differentiable and form != "meta":
        sum(output.square().sum() for output in differentiable).backward()
    leaves = [*tensors_in((args, kwargs)), *module.parameters()]
    return {
        "outputs": outputs,
        "state": dict(module.state_dict()),
        "gradients": [leaf.grad for leaf in leaves],
        "random": torch.rand(1),
    }


@contextlib.contextmanager
def installed():
    pydevsync.install()
    try:
        yield
    finally:
        pydevsync.uninstall()


def shapes(result):
    return [(output.shape, output.dtype) for output in result["outputs"]]


def compare(info, sample, form, training):
    """Return a word for how the two sides compare, or raise if they differ."""
    try:
        expected = outcome(info, sample, form, training)
    except Exception:
        return "fails in torch"
    has_meta_weights = any(value.is_meta for value in expected["state"].values())
    has_real_output = not all(output.is_meta for output in expected["outputs"])
    is_uninitialized = has_meta_weights and has_real_output
    try:
        with installed():
            actual = outcome(info, sample, form, training)
    except pydevsync.DeviceMismatch:
        if is_uninitialized:
            return "refused, where torch returns uninitialized memory"
        raise
    if is_uninitialized:
        assert all(output.is_meta for output in actual["outputs"])
        assert shapes(actual) == shapes(expected)
        return "same shape"
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return "same"


def pick_evenly(samples, count):
    """Return ``count`` of the samples, evenly spaced, or all if it is None."""
    if count is None or len(samples) <= count:
        return samples
    return [samples[index * len(samples) // count] for index in range(count)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, help="of each module; by default, all")
    parser.add_argument("--modules", nargs="+", help="such as nn.Linear; by default, all")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    counts = {form: collections.Counter() for form in options.forms}
    chosen = [info for info in module_db if not options.modules or info.name in options.modules]
    for info, training in itertools.product(chosen, (True, False)):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=training, training=training
        )
        samples = [sample for sample in samples if sample.forward_input is not None]
        for sample, form in itertools.product(pick_evenly(samples, options.samples), options.forms):
            try:
                counts[form][compare(info, sample, form, training)] += 1
            except Exception as error:
                counts[form]["different"] += 1
                case = f"{info.name}, {sample.desc!r}, {form}, training={training}"
                print(f"{case}: {type(error).__name__}: {str(error)[:400]}", flush=True)
    print(json.dumps(counts))
    has_differences = any(count["different"] for count in counts.values())
    return 1 if has_differences else 0


if __name__ == "__main__":
    sys.exit(main())
