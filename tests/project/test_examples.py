"""The examples and the benchmarks run as a user runs them."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

from pydevsync.testing import _library
from support.paths import ROOT

pytestmark = pytest.mark.slow


def run(script, *arguments):
    """Run a script of the repository, which must succeed, and return what it prints."""
    command = [sys.executable, ROOT / script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def read_loss_columns(output):
    """Return the two columns of losses in an example's table: ours, and those that it expects."""
    rows = re.findall(r"^ +\d +(\d\.\d+) +(\d\.\d+)$", output, re.MULTILINE)
    return [float(ours) for ours, _ in rows], [float(expected) for _, expected in rows]


def save_random_gpt2(folder):
    """Save a small GPT-2 whose tokens are single bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 257, "n_layer": 2, "n_embd": 24, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)).save_pretrained(folder)


@pytest.fixture
def model_option(tmp_path):
    """Return no option, for the real distilgpt2, or random weights if that cannot be had."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download("distilbert/distilgpt2", file)
    except LocalEntryNotFoundError:
        warnings.warn("distilgpt2 cannot be had, so random weights stand in", stacklevel=1)
        save_random_gpt2(tmp_path)
        return ["--model", tmp_path]
    return []


@pytest.fixture
def refusing_virtual_gpus(tmp_path, monkeypatch):
    """Put a folder where the virtual GPUs' build needs a file, so that they cannot start."""
    library = _library.build("cuda")
    cache = tmp_path / "cache"
    (cache / library.with_suffix(".lock").name).mkdir(parents=True)
    shutil.copy(_library.build("virt"), cache)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(cache))


@pytest.mark.virtual
@pytest.mark.skipif(torch.version.cuda is not None, reason="test_the_main_job shows it")
def test_the_main_job_falls_back_on_the_other_virtual_devices(refusing_virtual_gpus, tmp_path):
    save_random_gpt2(tmp_path)
    output = run("examples/finetune_split.py", "--steps", "1", "--model", tmp_path)
    assert "The logits are on virt:1 and the labels on virt:0" in output


def test_the_main_job(devices, model_option):
    output = run("examples/finetune_split.py", "--steps", "3", *model_option)
    device_type = "cuda" if torch.version.cuda is None else devices[0].type
    assert f"The logits are on {device_type}:" in output
    assert "Expected all tensors to be on the same device" in output
    ours, expected = read_loss_columns(output)
    assert ours[0] > ours[1] > ours[2]
    assert abs(ours[2] - expected[2]) < 1e-3
    assert re.search(r"with its (avx512|avx2|neon|portable|cuda) kernel", output)
    timed = re.findall(r"^  (\S+) +[\d.]+ ms +[\d.]+ copies +[\d.]+x faster$", output, re.MULTILINE)
    assert timed == ["pydevsync", 'inplace="forward"']


@pytest.mark.virtual
def test_the_lora_example(tmp_path):
    save_random_gpt2(tmp_path)
    output = run("examples/finetune_lora.py", "--steps", "3", "--model", tmp_path)
    ours, expected = read_loss_columns(output)
    assert ours[0] > ours[1] > ours[2]
    assert ours == pytest.approx(expected, abs=1e-4)
    rows = re.findall(r"([\d.]+)x DDP  (measured|computed)", output)
    (our_ratio, our_source), (torch_ratio, _), ddp_row = rows
    assert our_source == "measured"
    assert 1 <= float(our_ratio) < 1.5 < float(torch_ratio)
    assert ddp_row == ("1.00", "computed")


def test_the_distillation_example(devices, model_option):
    output = run("examples/distill.py", "--steps", "3", "--batch", "1", *model_option)
    ours, expected = read_loss_columns(output)
    assert len(ours) == 3
    assert ours == pytest.approx(expected, rel=1e-3, abs=2e-5)
    assert re.search(r"That is [\d.]+x the speed, in \d+% of the memory", output)


def test_the_dpo_example(devices, tmp_path):
    save_random_gpt2(tmp_path)
    output = run("examples/dpo.py", "--steps", "4", "--model", tmp_path)
    losses = re.findall(r"^ +\d +(\d\.\d+) +-?\d\.\d+$", output, re.MULTILINE)
    log_2 = "0.6931"  # the loss while the policy is still the reference
    assert losses[0] == log_2
    assert losses[3] != log_2
    assert "The scores are those of plain torch." in output


@pytest.mark.parametrize(
    ("script", "gpus", "expected"),
    [
        ("finetune_split.py", 1, ["cpu", "cuda:0"]),
        ("distill.py", 1, ["cuda:0", "cpu"]),
        ("distill.py", 3, ["cuda:0", "cuda:1"]),
        ("dpo.py", 1, ["cuda:0", "cpu"]),
        ("dpo.py", 3, ["cuda:0", "cuda:1"]),
        ("custom_loop.py", 1, ["cuda:0", "cpu"]),
        ("custom_loop.py", 3, ["cuda:0", "cuda:1", "cuda:2"]),
    ],
)
def test_an_example_uses_the_gpus_that_there_are(monkeypatch, script, gpus, expected):
    choose_devices = runpy.run_path(str(ROOT / "examples" / script))["choose_devices"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert [str(device) for device in choose_devices()] == expected


def test_the_quick_benchmarks(tmp_path):
    output = run("benchmarks/run.py", "--quick", "--out", tmp_path)
    families = re.findall(r"^## (\w+)$", output, re.MULTILINE)
    if torch.version.cuda is None:
        assert len(set(families)) == 14
    else:  # the family of virtual GPUs needs a CPU build of torch
        assert len(set(families)) == 13
    for family in families:
        cases = json.loads((tmp_path / f"{family}.json").read_text())["cases"]
        assert cases
        assert all(case["contenders"]["pydevsync"]["seconds"] > 0 for case in cases)
        assert "<svg" in (tmp_path / f"{family}.svg").read_text()


def test_the_custom_loop(devices):
    output = run("examples/custom_loop.py")
    assert f"Training on {devices[0]}, " in output
    assert "has the weights of the one-device run" in output


def test_the_custom_loop_across_processes():
    assert "has the weights of the one-process run" in run("examples/custom_loop_distributed.py")
