"""Files that earlier releases wrote still open, and give the results that they gave then."""

import importlib
import pickle
from pathlib import Path

import pytest
import torch

import pydevsync
import pydevsync.testing
from stored.format_1 import uses

FORMAT_1 = Path(__file__).parent / "stored" / "format_1"
PROGRAMS = sorted(path.stem for path in FORMAT_1.glob("*.pt2") if path.stem != "torch_labels")
PUBLIC_MODULES = [pydevsync, pydevsync.comm, pydevsync.distributed, pydevsync.testing]


def load(file_name):
    path = FORMAT_1 / file_name
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    if path.suffix == ".pt2":
        return torch.export.load(path)
    return torch.load(path, weights_only=False)


def assert_as_stored(result, name):
    torch.testing.assert_close(result, load("results.pt")[name], rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def readable_models():
    """Skip where transformers cannot use a model of another version even without our patch."""
    pytest.importorskip("transformers")
    try:
        assert_as_stored(uses.use_language_model(load("model_unpatched.pt")), "model_unpatched")
    except Exception as error:
        pytest.skip(f"this transformers cannot use the stored unpatched model: {error!r}")


@pytest.fixture(scope="module")
def readable_programs():
    """Skip where torch cannot run a program of another version even without our operators."""
    try:
        assert_as_stored(uses.use_program(load("torch_labels.pt2"), "torch_labels"), "torch_labels")
    except Exception as error:
        pytest.skip(f"this torch cannot run the stored program of its own operators: {error!r}")


@pytest.mark.parametrize(
    "file_name", ["loss_module.pt", "loss_module.pickle", "loss_partial.pickle"]
)
def test_a_loss_gives_the_same_value_and_gradient(file_name):
    assert_as_stored(uses.use_loss(load(file_name)), Path(file_name).stem)


def test_the_loss_module_keeps_its_keywords():
    module = load("loss_module.pt")
    expected = {
        "class_dim": -1,
        "inplace": True,
        "shift": True,
        "logit_scale": 0.7,
        "softcap": 2.5,
        "z_loss": 0.01,
        "normalizer": 7.0,
        "output_dtype": torch.float64,
        "output_device": "cpu",
    }
    assert type(module) is pydevsync.CrossEntropyLoss
    assert {name: getattr(module, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "scalars", "output_device"),
    [
        ("wrapper_on_cpu", "mean", "cpu"),
        pytest.param("wrapper_on_devices", len, "virt:0", marks=pytest.mark.virtual),
        pytest.param("wrapper_under_install", "stack", "virt:0", marks=pytest.mark.virtual),
    ],
)
def test_a_wrapper_gives_the_same_outputs_and_gradients(name, scalars, output_device):
    wrapper = load(f"{name}.pt")
    assert type(wrapper) is pydevsync.DataParallel
    assert wrapper.scalars == scalars
    assert wrapper.src_device_obj == wrapper.module.weight.device
    assert_as_stored(uses.use_wrapper(wrapper), name)
    assert wrapper(uses.values(3, 5, uses.FEATURES))[0].device == torch.device(output_device)


@pytest.mark.usefixtures("readable_models")
@pytest.mark.parametrize(
    "name", ["model_patched", "model_fused", "model_own_forward", "model_own_loss_function"]
)
def test_a_patched_model_is_still_patched_and_trains_alike(name):
    model = load(f"{name}.pt")
    assert_as_stored(uses.use_language_model(model), name)
    ids = torch.zeros(1, 3, dtype=torch.long)
    if name in ("model_fused", "model_own_forward"):
        assert model(input_ids=ids, labels=ids).logits is None
    else:
        with pytest.warns(RuntimeWarning, match="patch_transformers: .* got no labels"):
            model(input_ids=ids)


def test_the_hints_keep_their_meaning():
    records = load("records.pickle")
    seen = []

    class Recorder(torch.nn.Module):
        def forward(self, columns, constants):
            seen.append((columns.tolist(), constants))
            return pydevsync.Split(columns, 1)

    wrapper = pydevsync.DataParallel(Recorder(), ["cpu", "cpu"], check=False)
    output = wrapper(records["split"], records["replicated"])
    assert sorted(seen) == [([[0, 1], [3, 4]], [1, 2]), ([[2], [5]], [1, 2])]
    assert output.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("verification", {"differences": ["output: differs by 0.5"], "cause": "dropout"}),
        ("move", {"file": "train.py", "line": 12, "operator": "add", "source": "cpu"}),
        ("move", {"target": "virt:0", "count": 3, "bytes": 108}),
        ("finding", {"code": "idle-devices", "cause": "virt:1 holds nothing."}),
        ("finding", {"fix": "Split the model."}),
        ("placement", {"layers": ["body", "head"], "bytes": 4096}),
        ("report", {"build": {"torch": "2.13.0"}, "kernels": {"cpu": "avx2"}}),
        ("report", {"peers": {"virt:0 to virt:1": "direct"}}),
    ],
)
def test_a_result_keeps_its_fields(name, fields):
    record = load("records.pickle")[name]
    assert {field: getattr(record, field) for field in fields} == fields


def test_the_results_still_print_and_compare():
    records = load("records.pickle")
    assert not records["verification"].ok
    assert "Likely cause: dropout" in str(records["verification"])
    assert "train.py:12" in str(records["move"])
    assert records["report"].model == {"virt:0": records["placement"]}
    assert records["report"].findings == [records["finding"]]
    assert "Fix: Split the model." in str(records["report"])


def test_every_public_function_and_class_is_found_again():
    stored = load("public_names.pickle")
    assert len(stored) == 46
    for (module, name), value in stored.items():
        assert value is getattr(importlib.import_module(module), name)


@pytest.mark.usefixtures("readable_programs")
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_gives_the_same_loss(name):
    program = load(f"{name}.pt2")
    assert any(str(node.target).startswith("pydevsync.") for node in program.graph.nodes)
    assert_as_stored(uses.use_program(program, name), name)


@pytest.mark.usefixtures("readable_programs")
def test_an_exported_program_still_checks_its_labels():
    logits, labels = uses.program_inputs("plain_labels")
    with pytest.raises(IndexError):
        load("plain_labels.pt2").module()(logits, labels.fill_(uses.CLASSES))


def test_every_stored_result_has_its_file():
    assert set(load("results.pt")) <= {path.stem for path in FORMAT_1.iterdir()}


@pytest.mark.parametrize("module", PUBLIC_MODULES, ids=lambda module: module.__name__)
def test_a_new_pickle_of_a_public_name_holds_no_private_path(module):
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            assert b"._" not in pickle.dumps(value), name
            assert pickle.loads(pickle.dumps(value)) is value
