"""Pins the public names and signatures. A released line here may gain keywords, and never change."""

import importlib
import inspect

EXTRAS = (
    "shift=False, logit_scale=1.0, softcap=None, z_loss=0.0, normalizer=None, output_dtype=None, "
    "output_device=None"
)
TORCHS = (
    "weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', "
    "label_smoothing=0.0"
)
PUBLIC = {
    "pydevsync": {
        "BackendUnavailable": RuntimeError,
        "DeviceMismatch": RuntimeError,
        "cross_entropy": f"(input, target, {TORCHS}, *, class_dim=1, inplace=False, {EXTRAS})",
        "CrossEntropyLoss": f"({TORCHS}, *, class_dim=1, inplace=False, {EXTRAS})",
    },
    "pydevsync.testing": {"enable_virtual_devices": "(count)"},
}


def outline(value):
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isclass(value) and issubclass(value, Exception):
        return value.__base__
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_names_and_signatures():
    for name, expected in PUBLIC.items():
        module = importlib.import_module(name)
        assert {key: outline(getattr(module, key)) for key in module.__all__} == expected
