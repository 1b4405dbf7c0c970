"""Models of transformers train and generate under DataParallel as on one device."""

import pytest
import torch
from torch import nn

import pydevsync
from pydevsync import DataParallel
from pydevsync.testing._comm import stock_data_parallel
from support.models import batch, gradients, tiny, train
from support.numerics import assert_same

NEAR = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


@pytest.mark.parametrize("name", ["Bert", "GPT2"])
def test_real_architectures_train_as_on_one_device(devices, name):
    def count_labels(labels, **_):
        if name == "GPT2":  # a causal model does not predict its first token
            labels = labels[:, 1:]
        return (labels != -100).sum()

    reference = tiny(name)
    wrapped = DataParallel(tiny(name).to(devices[0]), devices[:3], scalars=count_labels)
    for step, rows in enumerate([7, 2, 6, 5]):
        outputs = [model(**batch(rows, step)) for model in (wrapped, reference)]
        for model, output in zip((wrapped, reference), outputs, strict=True):
            model.zero_grad()
            output.loss.backward()
            torch.optim.SGD(model.parameters(), 0.05).step()
        actual, expected = outputs
        assert type(actual) is type(expected)
        torch.testing.assert_close(
            (actual.loss, actual.logits),
            (expected.loss, expected.logits),
            rtol=1e-3,
            atol=1e-4,
            check_device=False,
        )
    torch.testing.assert_close(gradients(wrapped), gradients(reference), rtol=1e-3, atol=1e-4)


def test_a_returned_cache_goes_on_as_on_one_device(devices):
    reference = tiny("Gemma2").eval()
    model = tiny("Gemma2").eval().to(devices[0])
    ids = batch(4)["input_ids"]
    cache = DataParallel(model, devices[:2])(ids[:, :-1]).past_key_values
    numbers = [value for layer in cache.layers for value in vars(layer).values()]
    assert not any(getattr(value, "shape", None) == (2,) for value in numbers)
    logits = model(ids[:, -1:].to(devices[0]), past_key_values=cache).logits
    torch.testing.assert_close(logits, reference(ids).logits[:, -1:], **NEAR)


def test_generate_and_the_sharded_loss(devices):
    reference = tiny("Llama").eval()
    data = batch(5)
    wrapped = DataParallel(tiny("Llama").eval().to(devices[0]), devices[:3])
    ends = reference.generate(data["input_ids"], max_new_tokens=1)[:2, -1].tolist()
    options = {"max_new_tokens": 4, "eos_token_id": [*ends, 2, 2, 2]}
    assert_same(
        wrapped.call("generate", data["input_ids"], **options),
        reference.generate(data["input_ids"], **options),
    )

    wrapped.gather_outputs = False
    shards = [output.logits for output in wrapped(data["input_ids"])]
    assert [shard.device for shard in shards] == devices[:3]
    pydevsync.sharded_cross_entropy(
        shards, data["labels"], dim=0, class_dim=-1, shift=True
    ).backward()
    reference(**data).loss.backward()
    torch.testing.assert_close(gradients(wrapped), gradients(reference), **NEAR)


@pytest.mark.virtual
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_trainer_gets_the_losses_that_torchs_wrapper_gives(devices, tmp_path, name):
    def losses(wrapper):
        def prepare(trainer):
            trainer.args._n_gpu = 3
            trainer._train_batch_size = 7
            trainer.model.to(devices[0])
            vars(trainer.args)["_setup_devices"] = devices[0]
            trainer.accelerator.device_placement = False
            trainer._wrap_model = lambda model, *_, **__: wrapper(model, devices[:3])

        return train(
            tiny(name, use_cache=False), tmp_path, prepare=prepare, per_device_train_batch_size=2
        )

    # torch's replicas run a patched model too.
    with stock_data_parallel():
        expected = losses(
            lambda model, ids: nn.DataParallel(pydevsync.patch_transformers(model), ids)
        )
    torch.testing.assert_close(losses(DataParallel), expected, rtol=1e-4, atol=1e-5)
