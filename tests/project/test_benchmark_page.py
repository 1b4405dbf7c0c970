"""benchmarks/page.py writes one whole run into the manual, and refuses anything less."""

import sys
import types

import pytest
import torch

from support.paths import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))

import machine
import meters
import page
import run
from case import OURS, Case, Comparison

METHOD = "# Benchmarks\n\nThe method.\n"


def ours():
    return torch.ones(1)


def peer():
    return torch.ones(1)


def measured_cases(config):
    yield Case(
        "a | b",
        {OURS: ours, "peer": peer, "absent": "it is not installed"},
        targets={"peer": 10},
        comparisons=[Comparison(OURS, "peer", at_most=0.1)],
        profile_memory=False,
    )


@pytest.fixture
def suite(monkeypatch, tmp_path):
    """A suite of two families with fixed times, and a page that has only its method."""
    families = {}
    for name in ("first", "second"):
        families[name] = types.ModuleType(name, f"What {name} measures.")
        families[name].cases = measured_cases
    for module in (run, page):
        monkeypatch.setattr(module, "FAMILIES", tuple(families))
        monkeypatch.setattr(module, "family_module", families.get)
    monkeypatch.setattr(run, "missing", lambda package: "plots are slow")
    monkeypatch.setattr(
        meters, "measure_seconds", lambda work, *_: 0.002 if work is ours else 0.006
    )
    monkeypatch.setattr(machine, "copy_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(machine, "_processor", lambda: "Alpha")
    monkeypatch.setattr(machine, "_package_versions", lambda: {"torch": "2.13.0"})
    monkeypatch.setattr(page, "PAGE", tmp_path / "benchmarks.md")
    page.PAGE.write_text(METHOD)

    def measure(*options):
        options = ("--device=cpu", "--seconds=0.01", f"--out={tmp_path}", *options)
        monkeypatch.setattr(sys, "argv", ["run.py", *options])
        run.main()

    def write_page():
        monkeypatch.setattr(sys, "argv", ["page.py", str(tmp_path)])
        page.main()
        return page.PAGE.read_text()

    return types.SimpleNamespace(families=families, measure=measure, write_page=write_page)


def assert_refused(suite, capsys, reason):
    with pytest.raises(SystemExit):
        suite.write_page()
    assert reason in capsys.readouterr().err
    assert page.PAGE.read_text() == METHOD


def test_the_page_has_the_figures_and_no_targets(suite, capsys):
    suite.measure()
    text = suite.write_page()

    assert "MISSED" in capsys.readouterr().out
    assert text.startswith(METHOD + "\n## Figures: Alpha")
    assert "| torch | 2.13.0 |" in text
    assert text.endswith(
        "What second measures.\n\n"
        "| case | contender | median | time / ours | notes |\n"
        "| --- | --- | --- | --- | --- |\n"
        "| a \\| b | pydevsync | 2 ms +-0% |  | 0.33 x peer |\n"
        "|  | peer | 6 ms +-0% | 3.00x |  |\n"
    )


def test_a_family_that_was_run_again_adds_its_bandwidth(suite, monkeypatch):
    suite.measure()
    assert "| copy bandwidth, GB/s | 1.0 |" in suite.write_page()
    monkeypatch.setattr(machine, "copy_bandwidth", lambda device: 2e9)
    suite.measure("--only=second")
    assert "| copy bandwidth, GB/s | 1.0 to 2.0 |" in suite.write_page()


def test_the_chart_has_only_the_peers_of_its_cases(monkeypatch):
    drawn = []
    monkeypatch.setattr(page.report, "plot", lambda title, cases, path: drawn.extend(cases))
    monkeypatch.setattr(page, "CHART_CASES", ["shown"])
    contenders = {"peer": {"ratio": 2.0}, page.COPY: {"ratio": 0.5}}
    cases = [{"case": name, "contenders": contenders} for name in ("hidden", "shown")]
    description = {"device": "cuda:0", "gpus": ["Alpha"]}
    page.draw_chart({"machine": description, "cases": cases})
    assert drawn == [{"case": "shown", "contenders": {"peer": {"ratio": 2.0}}}]


def test_a_run_replaces_only_the_section_of_its_own_machine(suite, monkeypatch):
    for processor, seconds in [("Alpha", 1), ("Beta", 2), ("Alpha", 3)]:
        monkeypatch.setattr(machine, "_processor", lambda processor=processor: processor)
        monkeypatch.setattr(meters, "measure_seconds", lambda *_, seconds=seconds: seconds)
        suite.measure()
        text = suite.write_page()

    _, alpha, beta = text.split(page.SECTION_PREFIX)
    assert alpha.startswith("Alpha") and "| 3 s" in alpha and "| 1 s" not in alpha
    assert beta.startswith("Beta") and "| 2 s" in beta


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--quick", "was quick"),
        ("--case=a", "left out cases"),
        ("--no-virtual", "left out cases"),
        ("--only=first", "no results of second"),
    ],
)
def test_a_partial_run_is_refused(suite, capsys, option, reason):
    suite.measure(option)
    assert_refused(suite, capsys, reason)


def test_results_of_two_machines_are_refused(suite, capsys, monkeypatch):
    suite.measure()
    monkeypatch.setattr(machine, "_processor", lambda: "Beta")
    suite.measure("--only=second")
    assert_refused(suite, capsys, "different machines")


def test_a_failed_case_is_refused(suite, capsys):
    suite.families["second"].cases = lambda config: [Case("wrong", {OURS: ours})]
    with pytest.raises(SystemExit):
        suite.measure()
    assert_refused(suite, capsys, "'wrong' failed")


def test_a_run_that_is_cut_off_keeps_its_finished_families(suite, capsys):
    def interrupt(config):
        raise KeyboardInterrupt

    suite.families["second"].cases = interrupt
    with pytest.raises(KeyboardInterrupt):
        suite.measure()
    assert_refused(suite, capsys, "the run of second")

    suite.families["second"].cases = measured_cases
    suite.measure("--only=second")
    assert suite.write_page().count("3.00x") == 2
