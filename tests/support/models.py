"""Tiny transformers models without dropout, and a way to train them."""

import pytest
import torch
import transformers as hf
from accelerate import dispatch_model

VOCABULARY = 97
_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# For each model, the rest of its class's name and the arguments of its config.
_MODELS = {
    "GPT2": (
        "LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "Llama": ("ForCausalLM", _DECODER),
    "Qwen2": ("ForCausalLM", _DECODER),
    "Mixtral": ("ForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "Gemma2": ("ForCausalLM", {**_DECODER, "head_dim": 8, "final_logit_softcapping": 1.5}),
    "Cohere": ("ForCausalLM", {**_DECODER, "logit_scale": 0.3}),
    "Bert": ("ForMaskedLM", _DECODER),
    "T5": (
        "ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "Bart": ("ForConditionalGeneration", {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}),
}


def tiny(name, task=None, **changes):
    """Return a model in training mode. Each call gives the same weights."""
    torch.manual_seed(0)
    default_task, sizes = _MODELS[name]
    config = getattr(hf, f"{name}Config")(vocab_size=VOCABULARY, **sizes, **changes)
    for key, value in vars(config).items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return getattr(hf, name + (task or default_task))(config).train()


def split(model, first, second):
    """Untie the head, and put it on the second device. With None for both, only untie it."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    if first is None:
        return model
    device_map = {
        name: str(second if name == "lm_head" else first) for name, _ in model.named_children()
    }
    return dispatch_model(model, device_map, main_device=str(first), force_hooks=True)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    options.setdefault("target_modules", "all-linear")
    options.setdefault("init_lora_weights", False)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def batch(rows=3, seed=1):
    """Return rows of six tokens, with about a third of their labels ignored."""
    ids = torch.randint(3, VOCABULARY, (rows, 6), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)}


def gradients(model):
    return [None if weight.grad is None else weight.grad.cpu() for weight in model.parameters()]


def train(model, folder, *, prepare=lambda trainer: None, **arguments):
    """Return each step's loss and gradient norm, in a short Trainer run that accumulates."""
    data = batch(24)
    rows = [{key: value[row] for key, value in data.items()} for row in range(24)]
    settings = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
    }
    trainer = hf.Trainer(
        model, hf.TrainingArguments(folder, **settings | arguments), train_dataset=rows
    )
    prepare(trainer)
    trainer.train()
    return [
        (entry["loss"], entry["grad_norm"])
        for entry in trainer.state.log_history
        if "loss" in entry
    ]
