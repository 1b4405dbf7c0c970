"""The benchmarks' own logic. No test here judges a speed."""

import importlib
import json
import os
import platform
import re
import resource
import subprocess
import sys
import types
from unittest import mock

import psutil
import pytest
import torch

from pydevsync import _torch_private
from support.paths import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))

import meters
import report
import run
from case import OURS, Case, Comparison, Config, LazyCase
from families import free_bytes, fused_head, loss_cases, post_training
from harness import measure
from records import Records

QUICK = Config(torch.device("cpu"), quick=True, seconds=0.001, compile=False)


def make_one():
    return torch.ones(1)


def passing_case(name):
    return Case(name, {OURS: make_one, "peer": make_one}, profile_memory=False)


def run_out_of_memory():
    raise MemoryError("out of memory")


def run_family(monkeypatch, folder, cases, *options):
    """Run run.py in this process, with ``cases`` as the loss family."""
    family = types.SimpleNamespace(cases=cases, HAS_GROUPS=True)
    monkeypatch.setattr(run, "family_module", lambda name: family)
    monkeypatch.setattr(run, "missing", lambda package: "plots are slow")
    monkeypatch.setattr("machine.copy_bandwidth", lambda device: 1.0)
    common_options = ["--only=loss", "--device=cpu", "--seconds=0.001", f"--out={folder}"]
    monkeypatch.setattr(sys, "argv", ["run.py", *common_options, *options])
    run.main()


def failures_by_case(folder):
    """Return, for each case in the JSON file, why it failed, or None if it did not."""
    cases = json.loads((folder / "loss.json").read_text())["cases"]
    return {case["case"]: case.get("failed") for case in cases}


def test_each_case_is_written_as_it_ends_and_a_failure_stops_nothing(monkeypatch, tmp_path):
    seen = {}

    def cases(config):
        yield passing_case("first")
        seen.update(failures_by_case(tmp_path))
        yield LazyCase("too large", run_out_of_memory)
        yield Case("wrong", {OURS: lambda: 2 * make_one(), "peer": make_one})
        yield passing_case("last")
        run_out_of_memory()

    with pytest.raises(SystemExit, match="These cases failed: too large; wrong; the rest"):
        run_family(monkeypatch, tmp_path, cases)
    assert seen == {"first": None}
    assert failures_by_case(tmp_path) == {
        "first": None,
        "too large": "MemoryError: out of memory",
        "wrong": "AssertionError: pydevsync differs from peer by 1",
        "last": None,
        "the rest of loss.cases": "MemoryError: out of memory",
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--case=bf16"], ["a bf16", "b bf16"]),
        (["--case=b bf", "--case=fp32"], ["b bf16", "c fp32"]),
        (["--group=headline", "--group=variants"], ["b bf16", "a bf16"]),
    ],
)
def test_only_selected_cases_are_built(monkeypatch, tmp_path, options, expected):
    def cases(config):
        yield LazyCase("a bf16", lambda: passing_case("a"), "variants")
        yield LazyCase("b bf16", lambda: passing_case("b"), "headline")
        yield passing_case("c fp32")
        yield LazyCase("never", run_out_of_memory)

    run_family(monkeypatch, tmp_path, cases, *options)
    assert list(failures_by_case(tmp_path)) == expected


def test_virtual_devices_get_a_process_that_sees_no_gpu(monkeypatch, tmp_path):
    def crash(command, env, check):
        assert env["CUDA_VISIBLE_DEVICES"] == ""
        assert "--device=cpu" in command
        raise subprocess.CalledProcessError(1, "child")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(subprocess, "run", crash)
    records = Records(tmp_path)
    records.start("loss", {}, quick=True)
    config = Config(torch.device("cuda:0"), quick=True, seconds=1)
    run.run_apart("virtual_cases", ["loss"], config, records)
    assert "exit status 1" in failures_by_case(tmp_path)["the process for virtual_cases"]


def test_an_optional_peer_that_raises_is_left_out():
    case = passing_case("case")
    case.contenders["other"] = run_out_of_memory
    case.optional = ("other",)
    assert measure(case, QUICK)["contenders"]["other"] == {"skipped": "MemoryError: out of memory"}


@pytest.mark.parametrize(("at_most", "verdict"), [(1.6, "met"), (1.4, "MISSED")])
def test_a_time_in_units_of_another(monkeypatch, at_most, verdict):
    def our_work():
        return make_one()

    def measure_seconds(work, device, calls):
        return 3 if work is our_work else 2

    monkeypatch.setattr(meters, "measure_seconds", measure_seconds)
    case = passing_case("case")
    case.contenders[OURS] = our_work
    case.comparisons = [Comparison(OURS, "peer", at_most)]
    assert f"1.50 x peer (at most {at_most}: {verdict})" in report.table([measure(case, QUICK)])


def test_figures_and_their_targets_go_to_the_right_rows():
    case = passing_case("case")
    case.observe = lambda work: {"of all": work().item()}
    case.observe_ours = lambda: {"of ours": 2}
    case.observed_at_most = {"of all": 3}
    case.observed_at_least = {"of ours": 4}
    rows = measure(case, QUICK)["contenders"]
    assert rows[OURS]["observed"] == {"of all": 1, "of ours": 2}
    assert rows[OURS]["observed_at_most"] == {"of all": 3}
    assert rows[OURS]["observed_at_least"] == {"of ours": 4}
    assert rows["peer"]["observed"] == {"of all": 1}
    assert not {"observed_at_most", "observed_at_least"} & rows["peer"].keys()


@pytest.mark.parametrize("family", run.FAMILIES)
def test_a_family_explains_its_table_and_names_no_target(family):
    summary, _, explanation = importlib.import_module(f"families.{family}").__doc__.partition("\n")
    assert summary.endswith(".")
    assert explanation.strip()
    assert not re.search(r"\btargets?\b|\bwe aim\b", summary + explanation, re.IGNORECASE)


def test_the_free_memory_of_the_host_needs_no_proc_folder(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=123))
    assert free_bytes(torch.device("cpu")) == 123


@pytest.mark.parametrize(("system", "expected"), [("Linux", 5 * 1024), ("Darwin", 5)])
def test_the_peak_resident_memory_is_in_bytes_on_each_system(monkeypatch, system, expected):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(resource, "getrusage", lambda who: types.SimpleNamespace(ru_maxrss=5))
    assert meters.read_peak_resident_bytes() == expected


def test_a_head_whose_logits_do_not_fit_still_has_peers(monkeypatch):
    monkeypatch.setattr(fused_head, "free_bytes", lambda device: 0)
    monkeypatch.setattr(fused_head, "_CHUNK_TOKENS", 16)
    monkeypatch.delattr(torch.nn.functional, "linear_cross_entropy", raising=False)
    case = fused_head._compare_with_peers(QUICK, fused_head.Head(50, 8, 1001))
    rows = measure(case, QUICK)["contenders"]
    assert "GB are free" in rows[fused_head.EAGER]["skipped"]
    assert rows[fused_head.EAGER_IN_CHUNKS]["seconds"] > 0
    assert rows[fused_head.PRODUCTS]["seconds"] > 0


@pytest.mark.parametrize("objective", [post_training.STATISTICS, post_training.JSD])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_no_peer_runs_bf16_products_that_the_cpu_emulates(monkeypatch, objective, has_instructions):
    monkeypatch.setattr(_torch_private, "cpu_multiplies_bfloat16", lambda: has_instructions)
    monkeypatch.setattr(post_training, "if_installed", lambda work, package: work)
    problem = post_training.Problem(objective, 4, 10, torch.bfloat16, features=8)
    contenders = post_training._make_head_contenders(QUICK, problem)
    with mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear:
        contenders[post_training.EAGER]()
    dtypes = {operand.dtype for call in linear.call_args_list for operand in call.args}
    assert dtypes == {torch.bfloat16 if has_instructions else torch.float32}
    assert callable(contenders[post_training.TRL]) == has_instructions


def test_only_the_inplace_rows_overwrite_the_logits():
    case = loss_cases.compare_with_a_copy(QUICK, loss_cases.Problem((5, 50_257)), all_peers=False)
    logits_bytes = 5 * 50_257 * 4
    for name in (OURS, loss_cases.INPLACE, loss_cases.INPLACE_FORWARD):
        case.reset()
        peak = meters.measure_peak_bytes(case.contenders[name], QUICK.device)
        assert (peak >= logits_bytes) == (name == OURS)


def test_recycling_is_off_while_memory_is_measured():
    seen = []

    def work():
        seen.append(os.getenv("PYDEVSYNC_RECYCLE_BYTES"))

    meters.measure_peak_bytes(work, QUICK.device)
    assert seen == ["0"]


def test_operators_are_counted_once_and_in_backward_too():
    x = torch.ones(3, requires_grad=True)
    assert meters.count_operators(lambda: x.square().sum()) == 2
    assert meters.count_operators(lambda: torch.autograd.grad(x.exp(), x, x)) == 2


@pytest.mark.parametrize(("woke_early", "expected"), [(False, 0.002), (True, None)])
def test_the_device_time_counts_only_work_queued_during_the_sleep(
    monkeypatch, woke_early, expected
):
    order = []
    begin = types.SimpleNamespace(query=lambda: woke_early, elapsed_time=lambda end: 2.0)
    end = types.SimpleNamespace(synchronize=lambda: order.append("wait"))

    def queue(work, device):
        work()
        return begin, end

    monkeypatch.setattr(meters, "_queue_between_events", queue)
    monkeypatch.setattr(meters, "_flush_l2_cache", lambda device: order.append("flush"))
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: order.append("sleep"))
    seconds = meters.measure_device_seconds(
        lambda: order.append("work"),
        QUICK.device,
        total_seconds=0.01,
        reset=lambda: order.append("reset"),
    )
    assert seconds == expected
    assert order == ["reset", "flush", "sleep", "work", "wait"] * 5
