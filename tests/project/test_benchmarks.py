"""The benchmarks' own logic. No test here judges a speed."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch

from support.paths import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))

import meters
import report
import run
from case import OURS, Case, Comparison, Config, LazyCase
from families import fused_head, loss_cases
from harness import measure
from records import Records

QUICK = Config(torch.device("cpu"), quick=True, seconds=0.001, compile=False)


def one():
    return torch.ones(1)


def sound(name):
    return Case(name, {OURS: one, "peer": one}, profile_memory=False)


def broken():
    raise MemoryError("out of memory")


def run_family(monkeypatch, folder, cases, *options):
    """Runs run.py in this process, with ``cases`` as the loss family."""
    family = types.SimpleNamespace(cases=cases, HAS_GROUPS=True)
    monkeypatch.setattr(run, "_module_of", lambda name: family)
    monkeypatch.setattr(run, "missing", lambda package: "plots are slow")
    monkeypatch.setattr(report, "copy_bandwidth", lambda device: 1.0)
    options = "--only=loss", "--device=cpu", "--seconds=0.001", f"--out={folder}", *options
    monkeypatch.setattr(sys, "argv", ["run.py", *options])
    run.main()


def recorded(folder):
    cases = json.loads((folder / "loss.json").read_text())["cases"]
    return {case["case"]: case.get("failed") for case in cases}


def test_each_case_is_written_as_it_ends_and_a_failure_stops_nothing(monkeypatch, tmp_path):
    seen = {}

    def cases(config):
        yield sound("first")
        seen.update(recorded(tmp_path))
        yield LazyCase("too large", broken)
        yield Case("wrong", {OURS: lambda: 2 * one(), "peer": one})
        yield sound("last")
        broken()

    with pytest.raises(SystemExit, match="These cases failed: too large; wrong; the rest"):
        run_family(monkeypatch, tmp_path, cases)
    assert seen == {"first": None}
    assert recorded(tmp_path) == {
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
        yield LazyCase("a bf16", lambda: sound("a"), "variants")
        yield LazyCase("b bf16", lambda: sound("b"), "headline")
        yield sound("c fp32")
        yield LazyCase("never", broken)

    run_family(monkeypatch, tmp_path, cases, *options)
    assert list(recorded(tmp_path)) == expected


def test_virtual_devices_get_a_process_that_sees_no_gpu(monkeypatch, tmp_path):
    def crash(command, env, check):
        assert env["CUDA_VISIBLE_DEVICES"] == "" and "--device=cpu" in command
        raise subprocess.CalledProcessError(1, "child")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(subprocess, "run", crash)
    records = Records(tmp_path)
    records.start("loss", {}, quick=True)
    run.run_apart("virtual_cases", ["loss"], Config(torch.device("cuda:0"), True, 1), records)
    assert "exit status 1" in recorded(tmp_path)["the process for virtual_cases"]


def test_an_optional_peer_that_raises_is_left_out():
    case = sound("case")
    case.contenders["other"] = broken
    case.optional = ("other",)
    assert measure(case, QUICK)["contenders"]["other"] == {"skipped": "MemoryError: out of memory"}


@pytest.mark.parametrize(("at_most", "verdict"), [(1.6, "met"), (1.4, "MISSED")])
def test_a_time_in_units_of_another(monkeypatch, at_most, verdict):
    monkeypatch.setattr(meters, "seconds", lambda work, device, calls: 3 if work is one else 2)
    case = sound("case")
    case.contenders["peer"] = lambda: one()
    case.comparisons = [Comparison(OURS, "peer", at_most)]
    assert f"1.50 x peer (at most {at_most}: {verdict})" in report.table([measure(case, QUICK)])


def test_a_head_whose_logits_do_not_fit_still_has_peers(monkeypatch):
    monkeypatch.setattr(fused_head, "free_bytes", lambda device: 0)
    monkeypatch.setattr(fused_head, "_CHUNK_TOKENS", 16)
    monkeypatch.delattr(torch.nn.functional, "linear_cross_entropy", raising=False)
    case = fused_head._against_peers(QUICK, fused_head.Head(50, 8, 1001))
    rows = measure(case, QUICK)["contenders"]
    assert "GB are free" in rows[fused_head.EAGER]["skipped"]
    assert rows[fused_head.EAGER_IN_CHUNKS]["seconds"] > 0
    assert rows[fused_head.PRODUCTS]["seconds"] > 0


def test_only_the_inplace_rows_overwrite_the_logits():
    case = loss_cases.in_copies(QUICK, loss_cases.Problem((5, 50_257)), all_peers=False)
    logits_bytes = 5 * 50_257 * 4
    for name in (OURS, loss_cases.INPLACE, loss_cases.FORWARD):
        case.reset()
        peak = meters.peak_bytes(case.contenders[name], QUICK.device)
        assert (peak >= logits_bytes) == (name == OURS)


def test_recycling_is_off_while_memory_is_measured():
    seen = []
    meters.peak_bytes(lambda: seen.append(os.getenv("PYDEVSYNC_RECYCLE_BYTES")), QUICK.device)
    assert seen == ["0"]


def test_operators_are_counted_once_and_in_backward_too():
    x = torch.ones(3, requires_grad=True)
    assert meters.operator_count(lambda: x.square().sum()) == 2
    assert meters.operator_count(lambda: torch.autograd.grad(x.exp(), x, x)) == 2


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
    monkeypatch.setattr(meters, "_cache_filler", lambda device: one())
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: order.append("sleep"))
    seconds = meters.device_seconds(
        lambda: order.append("work"), QUICK.device, whole=0.01, reset=lambda: order.append("reset")
    )
    assert seconds == expected
    assert order == ["reset", "sleep", "work", "wait"] * 5
