"""What pydevsync run says of multiprocessing children that fail, and --fail-fast."""

import re
import sys
import textwrap
from multiprocessing.shared_memory import SharedMemory

import pytest

from support.commands import RUN, finish, living, started
from support.paths import CASES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

CHILDREN = CASES / "children.py"
METHODS = ["fork", "spawn", "forkserver"]
RAISED = r"ended with an uncaught exception:.*ValueError: cannot read \\udcff\.jpg"
KILLED = r"was killed by SIGKILL, which its parent, process \d+, did not send"
ENDING = "pydevsync: ending the job, because of --fail-fast.\n"


def reports_in(stderr):
    return re.findall(r"pydevsync: child process \d+ (.*)", stderr)


def first_report(process):
    return next(line for line in process.stderr if line.startswith("pydevsync:"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("child", "words"),
    [
        ("raises", RAISED),
        ("is_killed", KILLED),
        ("is_interrupted", "ended with an uncaught exception: KeyboardInterrupt"),
        ("raises_with_a_full_queue", RAISED),
        ("is_killed_beside_its_own_child", KILLED),
        ("has_a_child_that_is_killed", KILLED),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_failure_is_reported_while_the_parent_is_blocked(method, child, words):
    with started([*RUN, CHILDREN, "blocked", method, child]) as process:
        assert re.match(
            rf"pydevsync: child process \d+ \('worker'\) {words}", first_report(process)
        )
        assert process.poll() is None


@pytest.mark.parametrize(
    ("method", "child", "words"),
    [("spawn", "raises", RAISED), ("spawn", "is_killed", KILLED), ("forkserver", "raises", RAISED)],
    ids=lambda value: value.split()[0],
)
def test_a_child_that_fails_while_it_reads_its_arguments_is_reported(method, child, words):
    with started([*RUN, CHILDREN, "blocked_in_start", method, child]) as process:
        assert re.search(words, first_report(process))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("child", "code"), [("raises", 1), ("is_killed", -9)])
def test_a_joined_child_is_reported_once_and_the_program_goes_on(method, child, code):
    done = finish([*RUN, CHILDREN, "joins", method, child])
    assert (done.returncode, done.stdout) == (0, f"exit code: {code}\n")
    assert len(reports_in(done.stderr)) == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_reported_child_is_still_there_for_its_parent_to_collect(method):
    with started([*RUN, CHILDREN, "collects_late", method]) as process:
        assert re.search(KILLED, first_report(process))
        assert process.communicate("\n")[0] == "-9\n"


def test_a_subclass_is_reported_and_sees_only_its_own_attributes():
    done = finish([*RUN, CHILDREN, "joins_subclass", "spawn"])
    assert re.search(RAISED, done.stderr)
    assert done.stdout == finish([sys.executable, CHILDREN, "joins_subclass", "spawn"]).stdout


def test_one_signal_from_the_parent_does_not_excuse_another():
    done = finish([*RUN, CHILDREN, "sends_another_signal", "fork"])
    (report,) = reports_in(done.stderr)
    assert "killed by SIGTERM" in report


@pytest.mark.parametrize("method", METHODS)
def test_children_that_end_as_intended_look_as_they_do_under_python(method):
    arguments = ["-X", "dev", CHILDREN, "ends_children_on_purpose", method]
    plain = finish([sys.executable, *arguments])
    ours = finish([*RUN, "--fail-fast", *arguments])
    assert plain.stdout.startswith("[0, 3, 4, 1, 0, -15, -9, -1, ")
    assert (ours.returncode, ours.stdout) == (0, plain.stdout)
    assert "pydevsync" not in ours.stderr


def test_a_signal_that_the_parent_sends_to_its_group_is_its_own():
    done = finish([*RUN, CHILDREN, "signals_its_group", "fork"])
    assert int(done.stdout) < 0
    assert done.stderr == ""


@pytest.mark.parametrize("method", METHODS)
def test_an_interruption_by_the_parent_is_no_failure(tmp_path, method):
    done = finish([*RUN, "--fail-fast", CHILDREN, "interrupts", method], TMPDIR=str(tmp_path))
    assert done.returncode == 0
    assert "KeyboardInterrupt" in done.stderr
    assert not reports_in(done.stderr)
    assert not list(tmp_path.glob("pydevsync*"))


def test_os_kill_can_be_kept_in_a_class_and_pickled():
    program = """
        import copy, os, pickle

        class Owner:
            send = os.kill

        Owner().send(os.getpid(), 0)
        for send in (os.kill, os.killpg):
            print(send.__name__, pickle.loads(pickle.dumps(send)) is copy.deepcopy(send) is send)
    """
    done = finish([*RUN, "-c", textwrap.dedent(program)])
    assert (done.stdout, done.stderr) == ("kill True\nkillpg True\n", "")


def test_the_watching_thread_takes_no_signal_and_causes_no_warning():
    done = finish([*RUN, "-W", "always", CHILDREN, "forks_and_waits_for_a_signal", "fork"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("ending", "words"), [("raises", RAISED), ("is_killed", KILLED)], ids=["raises", "is_killed"]
)
def test_fail_fast_leaves_no_process_and_no_file(tmp_path, method, ending, words):
    pids = tmp_path / "pids"
    pids.mkdir()
    command = [*RUN, "--fail-fast", CHILDREN, "blocked_among_descendants", method, ending, pids]
    done = finish(command, TMPDIR=str(tmp_path))

    assert done.returncode == 1
    assert re.search(f"(?s){words}.*{ENDING}", done.stderr)
    assert len(reports_in(done.stderr)) == 1
    assert done.stdout == "printed before the failure\nprinted after the start\n"
    assert len(list(pids.iterdir())) == 5
    assert not living(pids)
    assert not list(tmp_path.glob("pydevsync*"))


@pytest.mark.parametrize("child", ["raises", "is_killed"])
@pytest.mark.parametrize(
    "parent", ["joins", "blocked_with_stderr_captured", "blocked_on_a_program"]
)
def test_fail_fast_says_why_wherever_the_child_is(parent, child):
    done = finish([*RUN, "--fail-fast", CHILDREN, parent, "fork", child])
    assert (done.returncode, done.stdout) == (1, "")
    assert len(reports_in(done.stderr)) == 1
    assert ("in raises\n" in done.stderr) == (child == "raises")  # the traceback


def test_fail_fast_ends_a_program_that_is_stuck_in_native_code():
    done = finish([*RUN, "--fail-fast", CHILDREN, "blocked_holding_the_gil", "fork"])
    assert done.returncode == -9
    assert done.stderr.endswith(ENDING)


def test_fail_fast_lets_shared_memory_be_removed():
    done = finish([*RUN, "--fail-fast", CHILDREN, "blocked_with_shared_memory", "fork"])
    assert done.returncode == 1
    with pytest.raises(FileNotFoundError):
        SharedMemory(done.stdout.strip())


def test_fail_fast_spares_another_job():
    with started([*RUN, "--fail-fast", "-c", "print(flush=True); print(input())"]) as other:
        other.stdout.readline()
        assert finish([*RUN, "--fail-fast", CHILDREN, "blocked", "fork", "raises"]).returncode == 1
        assert other.communicate("alive\n") == ("alive\n", "")


def test_the_workers_of_torch():
    program = """
        import os, signal, sys, time, torch
        from torch.utils.data import DataLoader

        def fail(rank):
            raise KeyError("in a rank")

        def load(collate):
            return DataLoader(
                range(8), num_workers=2, collate_fn=collate, multiprocessing_context="fork"
            )

        list(load(list))
        next(iter(load(list)))
        try:
            list(load(fail))
        except KeyError:
            print("so far, so quiet", file=sys.stderr, flush=True)

        ranks = torch.multiprocessing.start_processes(fail, join=False, start_method="fork")
        ranks.processes[0].join()
        os.unlink(ranks.error_files[0])
        try:
            list(load(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
        except RuntimeError:
            print("torch has noticed too")
    """
    done = finish([*RUN, "-W", "ignore", "-c", textwrap.dedent(program)])
    assert done.stderr.startswith("so far, so quiet\n")
    raised, killed, *_ = reports_in(done.stderr)
    assert raised.endswith("uncaught exception: KeyError: 'in a rank'")
    assert re.search(KILLED, killed)
    assert done.stdout == "torch has noticed too\n"
