"""Split models for the tests of the pipeline, and ways to compare them with their uncut selves."""

import contextlib
import math

import torch
import transformers as hf
from accelerate import dispatch_model
from torch.utils._pytree import tree_leaves

import pydevsync
from pydevsync.testing import timeline

VOCABULARY = 64


def qwen(layers=4, *, tied=False, width=32, **changes):
    torch.manual_seed(0)
    config = hf.Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        initializer_range=0.2,
        use_cache=False,
        **changes,
    )
    return hf.Qwen2ForCausalLM(config).train()


def spread(model, devices, *, rotary=0):
    """Equal layers on each device. A tied head is with the embedding."""
    names = list(map(str, devices))
    layers = model.config.num_hidden_layers
    places = {f"model.layers.{i}": names[i * len(names) // layers] for i in range(layers)}
    places |= {"model.embed_tokens": names[0], "model.rotary_emb": names[rotary]}
    head = names[0 if model.config.tie_word_embeddings else -1]
    places |= {"model.norm": names[-1], "lm_head": head}
    # accelerate knows a tied weight by its address, which must not be freed and used again.
    _weights = model.state_dict()
    return dispatch_model(model, places, main_device=names[0], skip_keys="past_key_values")


def text(rows=8, length=8, *, device="cpu", padded=True, seed=1):
    """Rows of unequal lengths, of which the third and fourth have no label."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(2, length + 1, (rows, 1), generator=generator)
    mask = torch.arange(length) < (lengths if padded else torch.full_like(lengths, length))
    labels = ids.masked_fill(~mask, -100)
    if padded:
        labels[2:4] = -100
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return pydevsync.migrate(batch, device)


def step(model, *args, loss_of=None, **kwargs):
    """Return the output's tensors and every gradient, on the CPU and in float64."""
    model.zero_grad()
    output = model(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    (tensors[0].sum() if loss_of is None else loss_of(output)).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [tensor.detach().cpu().double() for tensor in (*tensors, *gradients)]


def assert_close(actual, expected, tolerance=2e-4):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.nan_to_num().abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance * scale + 1e-7, equal_nan=True
        )


@contextlib.contextmanager
def rows_seen_by(module):
    """Yield the batch sizes of a module's calls. A trial leaves none."""
    sizes = []
    handle = module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    try:
        yield sizes
    finally:
        handle.remove()


def busy_devices(work):
    work()
    with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf) as line:
        work()
    return line.overlap
