"""transformers, accelerate and PEFT take their CUDA branches, and give the CPU's numbers."""

import copy

import peft
import pytest
import torch
import transformers as hf

import pydevsync
from support import fused_heads, models
from support.pipelines import rows_seen_by

pytestmark = pytest.mark.virtual_gpus


def auto_mapped(model, folder):
    """Load the model with ``device_map="auto"``, on two GPUs of which neither can hold it."""
    model.save_pretrained(folder)
    size = sum(parameter.nbytes for parameter in model.parameters())
    room = {0: size * 9 // 10, 1: size}
    mapped = type(model).from_pretrained(folder, device_map="auto", max_memory=room)
    assert set(mapped.hf_device_map.values()) == {0, 1}
    return mapped


def on_first_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def assert_same_step(mapped, model):
    loss = mapped(**on_first_gpu(models.batch())).loss
    loss.backward()
    expected = model.double()(**models.batch()).loss
    expected.backward()
    close = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(loss.cpu(), expected, **close)
    torch.testing.assert_close(models.gradients(mapped), models.gradients(model), **close)


def test_a_device_map(tmp_path):
    model = models.tiny("Llama")
    assert_same_step(auto_mapped(model, tmp_path), model)


def test_a_mixture_of_experts(tmp_path):
    model = models.tiny("Mixtral")
    mapped = auto_mapped(model, tmp_path)
    model.set_experts_implementation("eager")  # the grouped product has no float64
    assert_same_step(mapped, model)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "offloaded"}])
def test_generate(tmp_path, options):
    model = models.tiny("Llama").eval()
    prompt = models.batch()["input_ids"]
    tokens = auto_mapped(model, tmp_path).generate(prompt.cuda(), max_new_tokens=5, **options)
    expected = model.generate(prompt, max_new_tokens=5, num_beams=options.get("num_beams", 1))
    assert tokens.tolist() == expected.tolist()


def test_an_adapter_is_saved_and_loaded(tmp_path):
    model = models.tiny("Llama")
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    adapted = peft.get_peft_model(auto_mapped(model, tmp_path / "model"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    reloaded = auto_mapped(model, tmp_path / "model")
    reloaded = peft.PeftModel.from_pretrained(reloaded, tmp_path / "adapter")
    on_cpu = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", torch_device="cpu")
    expected = on_cpu.double()(**models.batch()).loss.float()
    for each in (adapted, reloaded):
        torch.testing.assert_close(each(**on_first_gpu(models.batch())).loss.cpu(), expected)


def test_trainer_has_the_same_losses_with_a_pipeline(tmp_path):
    model = models.tiny("Llama")
    pydevsync.install(pipeline=True, micro_batches=2)
    try:
        mapped = auto_mapped(model, tmp_path / "model")
        with rows_seen_by(mapped.model.embed_tokens) as sizes:
            actual = models.train(mapped, tmp_path, use_cpu=False)
    finally:
        pydevsync.uninstall()
    assert sizes == [2] * 12
    torch.testing.assert_close(actual, models.train(model, tmp_path), rtol=1e-3, atol=0)


def test_trainer_uses_every_gpu(tmp_path):
    def check(trainer):
        assert trainer.args.n_gpu == 4
        assert trainer.args.parallel_mode == hf.training_args.ParallelMode.NOT_DISTRIBUTED

    model = models.tiny("GPT2")
    on_gpus = copy.deepcopy(model)
    options = {"use_cpu": False, "per_device_train_batch_size": 1}
    actual = models.train(on_gpus, tmp_path, prepare=check, **options)
    assert on_gpus.device == torch.device("cuda:0")
    torch.testing.assert_close(actual, models.train(model, tmp_path), rtol=1e-3, atol=0)


def test_torchs_data_parallel_gathers_lazy_logits_without_a_read():
    model = pydevsync.patch_transformers(models.tiny("Gemma2").cuda(), fuse_head=True)
    reference = models.tiny("Gemma2")
    parallel = torch.nn.DataParallel(model, device_ids=[0, 1])
    ids, labels = models.batch().values()
    with fused_heads.staying_fused():
        output = parallel(ids.cuda(), use_cache=False)
        loss = fused_heads.smoothed_loss(output, labels)
        expected = fused_heads.smoothed_loss(reference(ids), labels)
        fused_heads.assert_same_step(loss, model, expected, reference)
    torch.testing.assert_close(output.logits.cpu(), reference(ids).logits)
