"""A pipelined transformers model gives what it gives uncut, and keeps its devices busy."""

import copy
import gc
import inspect
import math

import peft
import pytest
import torch
import transformers as hf
from accelerate import dispatch_model

import pydevsync
from pydevsync.testing import check_streams, faulty_pair, traffic
from support.models import tiny
from support.pipelines import (
    PIPELINE_MARKS,
    assert_close,
    busy_devices,
    dispatch_evenly,
    rows_seen_by,
    run_step,
    tiny_qwen,
    token_batch,
)

pytestmark = PIPELINE_MARKS
MAX_MEMORY = {0: "1GiB", 1: "1GiB"}


def with_checkpoints(model, checkpoints):
    if checkpoints is not None:
        model.activation_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    return model


def first_layer(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[0]


def assert_matches_reference(model, batches, *, reference, micro_batches=4, tolerance=2e-4):
    """Assert that each batch runs in micro-batches, and gives the reference's results."""
    assert pydevsync.enable_pipeline(model, micro_batches=micro_batches) is model
    with rows_seen_by(first_layer(model)) as sizes:
        for batch in batches:
            sizes.clear()
            actual = run_step(model, **batch)
            assert max(sizes) == math.ceil(len(batch["input_ids"]) / micro_batches)
            assert_close(actual, run_step(reference, **pydevsync.migrate(batch, "cpu")), tolerance)


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("tied", [False, True])
def test_each_call_has_the_loss_and_gradients_of_float64(devices, tied, checkpoints):
    """The first batch cannot show whether the loss is a mean over rows or over labels."""
    model = with_checkpoints(
        dispatch_evenly(tiny_qwen(3, tied=tied), devices[:3], rotary_stage=-1), checkpoints
    )
    batches = [token_batch(padded=False), token_batch(device=devices[0]), token_batch(7, 5)]
    batches.append(token_batch() | {"num_items_in_batch": torch.tensor(50)})
    assert_matches_reference(model, batches, reference=tiny_qwen(3, tied=tied).double())


def test_outputs_keep_their_devices_types_and_shapes(devices):
    model = dispatch_evenly(tiny_qwen(2), devices[:2])
    options = {"output_hidden_states": True, "use_cache": True}
    expected = model(**token_batch(device=devices[0]), **options)
    pydevsync.enable_pipeline(model, micro_batches=4)
    with rows_seen_by(first_layer(model)) as sizes:
        actual = model(**token_batch(device=devices[0]), **options)
    assert sizes == [2] * 4

    def tensors(output):
        keys = [layer.keys for layer in output.past_key_values.layers]
        return output.loss, output.logits, *output.hidden_states, *keys

    assert type(actual) is type(expected)
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=1e-4, atol=1e-4)
    (gradient,) = torch.autograd.grad(actual.loss, actual.hidden_states[1])
    (expected_gradient,) = torch.autograd.grad(expected.loss, expected.hidden_states[1])
    assert (gradient.device, gradient.shape) == (devices[0], (8, 8, 32))
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("count", "tied", "rotary_stage", "checkpoints", "min_busy"),
    [
        (2, False, 0, None, 1.7),
        (4, False, -1, None, 2.75),
        (4, True, 0, None, 2.75),
        (4, False, -1, "non-reentrant", 2.75),
        (4, True, -1, "reentrant", 2.75),
    ],
)
def test_the_devices_are_busy_and_nothing_races(
    devices, count, tied, rotary_stage, checkpoints, min_busy
):
    model = with_checkpoints(
        dispatch_evenly(tiny_qwen(tied=tied), devices[:count], rotary_stage=rotary_stage),
        checkpoints,
    )
    batch = token_batch()

    def work():
        model(**batch).loss.backward()

    assert busy_devices(work) < 1.3
    pydevsync.enable_pipeline(model, micro_batches=8, check=False)
    assert busy_devices(work) >= min_busy
    with check_streams():
        work()


@pytest.mark.virtual
def test_a_mask_crosses_each_link_once_for_a_micro_batch(devices):
    def count_copies(layers):
        model = dispatch_evenly(tiny_qwen(layers), devices[:2])
        pydevsync.enable_pipeline(model, micro_batches=2, check=False)
        batch = token_batch(device=devices[0])
        model(**batch)
        with traffic() as counts:
            model(**batch)
        return counts.direct_copies

    assert count_copies(2) == count_copies(6)


@pytest.mark.parametrize("checkpoints", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("tied", [False, True])
def test_checkpoints_replay_their_dropout_and_a_seed_repeats_every_bit(devices, tied, checkpoints):
    def run(checkpoint_kind):
        model = dispatch_evenly(
            tiny_qwen(3, tied=tied, attention_dropout=0.5), devices[:3], rotary_stage=-1
        )
        pydevsync.enable_pipeline(
            with_checkpoints(model, checkpoint_kind), micro_batches=4, check=False
        )
        torch.manual_seed(5)
        return [*run_step(model, **token_batch()), torch.rand(3, device=devices[1]).cpu().double()]

    with_replays = run(checkpoints)
    assert_close(with_replays, run(None))
    assert all(map(torch.equal, with_replays, run(checkpoints)))


@pytest.mark.virtual
def test_logits_are_joined_where_the_device_map_returns_them(devices):
    model = dispatch_evenly(tiny_qwen(2, width=4), devices[:2])
    ids = token_batch(16, 32, device=devices[0])["input_ids"]

    @torch.no_grad()
    def peaks():
        model(ids)
        gc.collect()  # an earlier test's tensors must not be freed during the measurement
        before = list(map(torch.accelerator.memory_allocated, range(2)))
        for index in range(2):
            torch.accelerator.reset_peak_memory_stats(index)
        model(ids)
        return [torch.accelerator.max_memory_allocated(index) - before[index] for index in range(2)]

    uncut = peaks()
    pydevsync.enable_pipeline(model, micro_batches=4)
    for ours, stock in zip(peaks(), uncut, strict=True):
        assert ours <= 1.15 * stock


def test_a_pipelined_model_is_planned_as_it_is_uncut(devices):
    model = dispatch_evenly(tiny_qwen(), devices[:2])
    expected = str(
        pydevsync.plan_device_map(model, token_batch(), devices[:2], max_memory=MAX_MEMORY)
    )
    pydevsync.enable_pipeline(model, micro_batches=4)
    assert (
        str(pydevsync.plan_device_map(model, token_batch(), devices[:2], max_memory=MAX_MEMORY))
        == expected
    )


def test_the_trial_draws_no_random_number(devices):
    def run(check):
        model = dispatch_evenly(tiny_qwen(2, attention_dropout=0.5), devices[:2])
        pydevsync.enable_pipeline(model, micro_batches=4, check=check)
        torch.manual_seed(5)
        return run_step(model, **token_batch())

    assert all(map(torch.equal, run(check=True), run(check=False)))


def with_lora(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_lora(devices):
    model = with_lora(with_checkpoints(dispatch_evenly(tiny_qwen(2), devices[:2]), "reentrant"))
    reference = with_lora(tiny_qwen(2)).double()
    reference.load_state_dict(model.state_dict())
    assert_matches_reference(model, [token_batch()], reference=reference)


@pytest.mark.virtual
def test_autocast_keeps_one_cast_of_each_weight(devices):
    model = with_lora(dispatch_evenly(tiny_qwen(2, width=128), devices[:2]))

    def run():
        with torch.autocast(devices[0].type, torch.bfloat16):
            results = run_step(model, **token_batch())
            before = torch.accelerator.memory_allocated(1)
            output = model(**token_batch())
        return results, torch.accelerator.memory_allocated(1) - before, output.logits.dtype

    expected, held_uncut, dtype = run()
    pydevsync.enable_pipeline(model, micro_batches=4)
    actual, held, pipelined_dtype = run()
    assert_close(actual, expected, tolerance=0.05)
    assert pipelined_dtype == dtype and held <= 1.15 * held_uncut


@pytest.mark.parametrize("patches_first", [True, False])
def test_the_fused_head(devices, patches_first):
    model = dispatch_evenly(tiny_qwen(2, tied=True), devices[:2])
    if patches_first:
        pydevsync.patch_transformers(model, fuse_head=True)
    pydevsync.enable_pipeline(model, micro_batches=4)
    if not patches_first:
        pydevsync.patch_transformers(model, fuse_head=True)
    with rows_seen_by(first_layer(model)) as sizes:
        for batch in (token_batch(padded=False), token_batch()):
            loss, _logits, *gradients = run_step(tiny_qwen(2, tied=True).double(), **batch)
            assert_close(run_step(model, **batch), [loss, *gradients])
    assert sizes == [2] * 8


def test_an_encoder_and_a_decoder(devices):
    def t5():
        return tiny("T5", num_decoder_layers=2, use_cache=False)

    first, second, third = map(str, devices[:3])
    device_map = {name: first for name, _ in t5().named_children() if name != "decoder"}
    device_map |= {f"decoder.{name}": third for name, _ in t5().decoder.named_children()}
    del device_map["decoder.block"]
    device_map |= {
        "decoder.embed_tokens": first,
        "decoder.block.0": second,
        "decoder.block.1": third,
    }
    model = dispatch_model(t5(), device_map, main_device=first)
    assert_matches_reference(
        model, [token_batch(device=devices[0])], reference=t5().double(), tolerance=1e-3
    )
    runs = [run_step(model, **token_batch(device=devices[0])) for _ in range(3)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_a_caller_of_the_backbone_is_cut_too(devices):
    model = pydevsync.enable_pipeline(dispatch_evenly(tiny_qwen(2), devices[:2]), micro_batches=4)
    ids = token_batch()["input_ids"]
    with rows_seen_by(first_layer(model)) as sizes:
        assert_close(run_step(model.model, ids), run_step(tiny_qwen(2).double().model, ids))
    assert sizes == [2] * 4


def tiny_mixtral(**changes):
    return tiny("Mixtral", use_cache=False, experts_implementation="eager", **changes)


def test_a_balance_loss_runs_uncut(devices):
    model = dispatch_evenly(tiny_mixtral(output_router_logits=True), devices[:2])
    expected = run_step(model, **token_batch(device=devices[0]))
    pydevsync.enable_pipeline(model, micro_batches=4)
    with pytest.warns(pydevsync.DeviceWarning, match=r"runs uncut.*loss.*balance losses"):
        assert_close(run_step(model, **token_batch(device=devices[0])), expected)


def test_a_mixture_of_experts_that_reads_values_in_every_layer(devices):
    model = dispatch_evenly(tiny_mixtral(), devices[:2])
    assert_matches_reference(
        model, [token_batch(device=devices[0])], reference=tiny_mixtral().double()
    )


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_keeps_its_results(devices, use_cache):
    model = dispatch_evenly(tiny_qwen(2), devices[:2]).eval()

    def generate():
        torch.manual_seed(2)
        ids = token_batch(device=devices[0])["input_ids"]
        return model.generate(ids, max_new_tokens=3, do_sample=True, use_cache=use_cache).tolist()

    expected = generate()
    pydevsync.enable_pipeline(model, micro_batches=4)
    assert generate() == expected


def test_calls_that_cannot_be_cut_run_as_before(devices, tmp_path):
    model = pydevsync.enable_pipeline(dispatch_evenly(tiny_qwen(2), devices[:2]), micro_batches=4)
    device_map = {"model": str(devices[0]), "lm_head": "disk"}
    offloaded = dispatch_model(
        tiny_qwen(2), device_map, offload_dir=tmp_path, main_device=str(devices[0])
    )
    with rows_seen_by(first_layer(model)) as sizes:
        model(**token_batch(1))
        model(**token_batch(), past_key_values=hf.DynamicCache(), use_cache=True)
    with rows_seen_by(first_layer(offloaded)) as offloaded_sizes:
        pydevsync.enable_pipeline(offloaded, micro_batches=4)(**token_batch())
    assert (sizes, offloaded_sizes) == ([1, 8], [8])


@pytest.mark.parametrize(
    ("rows", "length", "count"),
    [(8, 8, 1), (8, 96, 3), (64, 64, 8), (3, 512, 3)],
)
def test_the_default_count_follows_the_devices_and_the_batch(devices, rows, length, count):
    model = pydevsync.enable_pipeline(
        dispatch_evenly(tiny_qwen(2, width=4), devices[:2]), check=False
    )
    with rows_seen_by(first_layer(model)) as sizes, torch.inference_mode():
        model(**token_batch(rows, length))
    assert len(sizes) == count and sum(sizes) == rows


@pytest.mark.virtual
@pytest.mark.filterwarnings("ignore:pydevsync")
@pytest.mark.parametrize("pair", [(0, 1), (1, 0), (2, 0)])
def test_a_bad_pair_is_staged(devices, unprobed, pair):
    with faulty_pair(devices[pair[0]], devices[pair[1]], "garbage"):
        model = dispatch_evenly(tiny_qwen(3), devices[:3], rotary_stage=-1)
        assert_matches_reference(
            model, [token_batch(device=devices[0])], reference=tiny_qwen(3).double()
        )
        with check_streams():
            run_step(model, **token_batch(device=devices[0]))


def test_the_model_stays_what_it_was(devices, tmp_path):
    model = dispatch_evenly(tiny_qwen(2), devices[:2])
    before = {name: dict(vars(module)) for name, module in model.named_modules()}
    signature = inspect.signature(model.forward)
    keys = list(model.state_dict())
    pydevsync.enable_pipeline(model, micro_batches=2)
    pydevsync.enable_pipeline(model, micro_batches=4)
    assert type(model) is hf.Qwen2ForCausalLM and list(model.state_dict()) == keys
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    loaded = hf.Qwen2ForCausalLM.from_pretrained(tmp_path).train()

    model_copy = copy.deepcopy(model)
    with rows_seen_by(first_layer(model_copy)) as sizes:
        assert_close(run_step(model_copy, **token_batch()), run_step(loaded, **token_batch()))
    assert sizes == [2] * 4 and all(weight.grad is None for weight in model.parameters())

    assert pydevsync.disable_pipeline(model) is model
    for name, module in model.named_modules():
        assert vars(module).keys() == before[name].keys()
        assert vars(module).get("forward") is before[name].get("forward")


def test_install_gives_each_dispatched_model_a_pipeline(devices):
    pydevsync.install(pipeline=True, micro_batches=4)
    try:
        model = dispatch_evenly(tiny_qwen(2), devices[:2])
        with rows_seen_by(first_layer(model)) as sizes:
            assert_close(
                run_step(model, **token_batch()), run_step(tiny_qwen(2).double(), **token_batch())
            )
            pydevsync.uninstall()
            model(**token_batch())
    finally:
        pydevsync.uninstall()
    assert sizes == [2, 2, 2, 2, 8]  # the second call runs uncut


def test_doctor_says_that_the_devices_take_turns(devices):
    def findings(model):
        return [
            str(finding) for finding in pydevsync.doctor(model).findings if "turns" in finding.code
        ]

    model = dispatch_evenly(
        tiny_qwen(3), devices[:2]
    )  # two layers, and one with a head of an eighth
    (finding,) = findings(model)
    assert "up to 1.6 times as fast" in finding and "enable_pipeline" in finding
    assert not findings(pydevsync.enable_pipeline(model)) and not findings(tiny_qwen(2))
