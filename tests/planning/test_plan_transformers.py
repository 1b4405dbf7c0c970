"""plan_device_map on models of transformers, against the peaks of whole steps."""

import json

import peft
import pytest
import torch
import transformers as hf
from accelerate import init_empty_weights
from test_plan import Job, assert_predicts

import pydevsync
from pydevsync import plan_device_map
from support.architectures import tiny_architecture

pytestmark = [pytest.mark.virtual, pytest.mark.filterwarnings("ignore::FutureWarning")]
VOCABULARY = 400


def decoder_config(name="Llama", **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    return getattr(hf, f"{name}Config")(**sizes | changes)


def decoder(name="Llama", experts="eager", **changes):
    config = decoder_config(name, **changes)
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation=experts)


def text_batch(rows=4, length=32):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def fused(model):
    return pydevsync.patch_transformers(model, fuse_head=True)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def image_and_text():
    model, make_batch = tiny_architecture("image_text", "qwen2_vl", with_images=True)
    batch = make_batch(4)
    return Job(model, batch | {"labels": batch["input_ids"].clone()})


JOBS = {
    "training": lambda: Job(decoder(), text_batch()),
    "inference": lambda: Job(decoder(), text_batch(), training=False),
    "autocast": lambda: Job(decoder(), text_batch(), autocast=True),
    "checkpoints": lambda: Job(checkpointed(decoder()), text_batch()),
    "LoRA": lambda: Job(with_lora(checkpointed(decoder(), reentrant=True)), text_batch()),
    "fused head": lambda: Job(fused(decoder()), text_batch()),
    "fused and tied": lambda: Job(fused(decoder(tie_word_embeddings=True)), text_batch(1, 8)),
    "looped experts": lambda: Job(
        checkpointed(decoder("Mixtral", num_local_experts=4)), text_batch()
    ),
    "encoder and decoder": lambda: Job(t5(), text_batch()),
    "image and text": image_and_text,
}


@pytest.mark.parametrize("name", JOBS)
def test_predicted_peaks(name):
    job = JOBS[name]()
    assert_predicts(job, job.plan(range(3)), error=0.04)


@pytest.mark.virtual_gpus
def test_predicted_peaks_with_cudas_dropout_rounding_and_grouped_products():
    job = Job(decoder("Mixtral", experts="grouped_mm", attention_dropout=0.1), text_batch())
    assert_predicts(job, job.plan(range(3)))


def test_there_is_room_for_all_tokens_to_take_one_expert():
    model = decoder("Mixtral", intermediate_size=512, num_local_experts=8, num_hidden_layers=2)
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.mlp.gate.weight)
    job = Job(model, text_batch(16, 16), training=False)
    plan = job.plan(range(2))
    measured = job.measured_peaks(plan)
    first = plan.stages[0]
    assert 1.1 * first.peak < measured[0] <= first.needed < 1.05 * measured[0]


def test_a_large_head_takes_the_place_of_layers():
    job = Job(decoder(num_hidden_layers=6, vocab_size=1500), text_batch(2, 8))
    plan = job.plan(range(2))
    assert [name for name in plan if plan[name] == 1][-1] == "lm_head"
    assert plan["model.layers.4"] == plan["model.rotary_emb"] == 0
    work = job.work(plan)
    operations = [stage.operations for stage in plan.stages]
    assert min(operations) / max(operations) == pytest.approx(min(work) / max(work), rel=0.01)


def test_rotary_tables_stay_on_the_first_device_without_a_layer():
    plan = plan_device_map(
        decoder(vocab_size=4000, tie_word_embeddings=True), text_batch(), range(2)
    )
    first = [name for name in plan if plan[name] == 0]
    assert first == ["model.embed_tokens", "model.rotary_emb", "lm_head"]


def test_the_blocks_in_a_stage_stay_whole():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2])
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 0, 1])}
    job = Job(hf.ResNetForImageClassification(config), batch)
    plan = job.plan(range(2))
    assert "resnet.encoder.stages.1.layers.0" in plan
    assert_predicts(job, plan, error=0.04)


@pytest.mark.both_kinds
@pytest.mark.parametrize("empty", [init_empty_weights, lambda: torch.device("meta")])
def test_an_empty_model_gets_the_plan_of_the_loaded_one(empty, tmp_path):
    batch = text_batch()
    limits = dict.fromkeys(range(3), "100MiB")
    original = decoder(tie_word_embeddings=True).eval()
    original.save_pretrained(tmp_path)
    with empty():
        model = decoder(tie_word_embeddings=True)
    plan = plan_device_map(model, batch, max_memory=limits)

    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=plan, use_kernels=False)

    assert loaded.hf_device_map == json.loads(json.dumps(plan))
    assert len(set(plan.values())) == 3
    assert plan_device_map(loaded, batch, max_memory=limits).stages == plan.stages
    torch.testing.assert_close(loaded(**batch).loss, original(**batch).loss)


def test_a_model_far_larger_than_the_host_is_planned():
    with torch.device("meta"):
        model = decoder(hidden_size=2**16, intermediate_size=2**18, vocab_size=2**18)
    plan = plan_device_map(model, text_batch(64, 2048), max_memory={0: "8TiB", 1: "8TiB"})
    assert sum(stage.peak for stage in plan.stages) > 16 * model.num_parameters() > 2**40


def test_a_fused_head_is_advised_only_if_there_is_none():
    for model, is_advised in ((decoder(), True), (fused(decoder()), False)):
        with pytest.raises(torch.OutOfMemoryError) as caught:
            plan_device_map(model, text_batch(), max_memory={0: 1000})
        assert ("fuse_head=True" in str(caught.value)) == is_advised
