"""launch: its results, what it says of a failed worker, and what it leaves running."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import pydevsync
from cases import failing_ranks, launched_ranks
from support.commands import living, run_python, started, wait_until
from support.paths import CASES, TESTS
from support.rank_pool import loopback_interface

pytestmark = pytest.mark.timeout(240)


@pytest.mark.slow
def test_two_launches_at_once_with_large_results():
    def launch(length):
        return pydevsync.launch(launched_ranks.describe_worker, 2, args=(length,))

    lengths = [5, 1 << 23]
    with ThreadPoolExecutor(2) as pool:
        launches = list(pool.map(launch, lengths))
    for results, length in zip(launches, lengths, strict=True):
        assert [result.rank for result in results] == [0, 1]
        for result in results:
            assert result.total.sum() == 2 * length
            assert result.listening_addresses <= {"127.0.0.1", "::1"}


@pytest.mark.virtual
def test_arguments_on_an_accelerator_go_to_each_workers_own():
    script = CASES / "launch_with_device_arguments.py"
    output = subprocess.check_output([sys.executable, script], text=True)
    expected = [([f"virt:{rank}", f"virt:{rank}", "cpu"], [0, 1]) for rank in range(2)]
    assert output.splitlines()[-1] == str(expected)


@pytest.fixture
def pids(tmp_path):
    """A folder in which each rank, and each process that it starts, is named by a file."""
    folder = tmp_path / "pids"
    folder.mkdir()
    yield folder
    for pid in living(folder):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "size", "words"),
    [
        ("raise", 2, r"raised.*in fail.*ValueError: cannot read\r\n\\udcff\.jpg"),
        ("exit", 1, "raised.*SystemExit: 0"),
        ("vanish", 1, "ended with exit status 3"),
        ("kill", 2, "was killed by SIGKILL"),
        pytest.param(
            "nameless signal",
            1,
            f"was killed by signal {failing_ranks.NAMELESS_SIGNAL} ",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals"),
        ),
    ],
    ids=["raise", "exit", "vanish", "kill", "nameless signal"],
)
@pytest.mark.timeout(120)  # the ranks' children would hold their sentinels open for longer
def test_a_failed_worker_is_named_and_no_descendant_is_left(pids, ending, size, words):
    with subprocess.Popen(["sleep", "200"]) as bystander:
        try:
            with pytest.raises(RuntimeError, match=f"(?s)launch: rank {size - 1} {words}"):
                pydevsync.launch(failing_ranks.fail, size, args=(ending, pids))
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert len(list(pids.iterdir())) >= 4 * size  # each rank, and three that it has started
    assert not living(pids)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_descendant_outlives_the_parent(pids, ending):
    program = """
        import os, signal, sys, time, pydevsync
        from cases import failing_ranks

        def fork(*_):
            if os.fork() == 0:
                time.sleep(200)  # it holds open the sentinel that the ranks have of this process
            print("forked", flush=True)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, fork)
        pydevsync.launch(failing_ranks.fail, 2, args=("hang", sys.argv[1]))
    """
    with started([sys.executable, "-c", textwrap.dedent(program), pids], cwd=TESTS) as parent:
        wait_until(pids.with_name("failing").exists, seconds=200)
        parent.send_signal(signal.SIGUSR1)
        # gloo may print first, and Python ignores a KeyboardInterrupt inside the hooks of a fork.
        assert any(line.endswith("forked\n") for line in parent.stdout)
        assert len(living(pids)) == 10  # each rank, and four that it has started
        parent.send_signal(ending)
        wait_until(lambda: not living(pids))


@pytest.mark.slow
def test_exits_that_are_no_failure_of_a_rank():
    """A rank's own fork exits, and the caller ignores SIGCHLD, so that it learns no exit code."""
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert pydevsync.launch(failing_ranks.fork_and_exit, 1) == [5]
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_what_cannot_be_pickled_is_refused():
    with pytest.raises(TypeError, match="top level of a file"):
        pydevsync.launch(lambda: 1, 2)


def test_a_bad_number_of_processes():
    with pytest.raises(ValueError, match="nprocs is 0"):
        pydevsync.launch(print, 0)


@pytest.mark.slow
def test_a_function_without_a_file_is_refused():
    done = run_python("import pydevsync\ndef f(): pass\npydevsync.launch(f)")
    assert "notebook or prompt" in done.stderr


@pytest.mark.slow
def test_two_torchrun_agents_as_two_nodes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback_interface(),
        "CUDA_VISIBLE_DEVICES": "",
    }
    agents = [
        subprocess.Popen(
            [*command, f"--node-rank={node}", "--module", "cases.launched_ranks"],
            stdout=subprocess.PIPE,
            text=True,
            cwd=TESTS,
            env=environment,
        )
        for node in range(2)
    ]
    try:
        for agent in agents:
            stdout, _ = agent.communicate(timeout=200)
            assert stdout.splitlines()[-1] == "[(0, [2.0]), (1, [2.0])]"
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
