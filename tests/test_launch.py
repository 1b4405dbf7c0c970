"""launch."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep

import psutil
import pytest
import ranks
from support import run_python

import pydevsync

pytestmark = pytest.mark.timeout(240)
TESTS = Path(__file__).parent


def test_two_launches_at_once_with_large_results():
    with ThreadPoolExecutor(2) as pool:
        launches = list(
            pool.map(lambda n: pydevsync.launch(ranks.describe_worker, 2, args=(n,)), [5, 1 << 23])
        )
    for results, length in zip(launches, [5, 1 << 23], strict=True):
        assert [(rank, total.sum().item()) for rank, total, _ in results] == [
            (0, 2 * length),
            (1, 2 * length),
        ]
        assert all(listening <= {"127.0.0.1", "::1"} for *_, listening in results)


@pytest.mark.virtual
def test_arguments_on_an_accelerator_go_to_each_workers_own():
    script = TESTS / "cases" / "launch_with_device_arguments.py"
    output = subprocess.check_output([sys.executable, script], text=True)
    expected = [([f"virt:{rank}", f"virt:{rank}", "cpu"], [0, 1]) for rank in range(2)]
    assert output.splitlines()[-1] == str(expected)


def workers_in(folder):
    pids = [int(path.name) for path in folder.iterdir()]
    return [
        pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
    ]


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "raised.*in fail.*KeyError"),
        ("exit", "raised.*SystemExit: 0"),
        ("vanish", "ended with exit status 3"),
        ("kill", "was killed by SIGKILL"),
    ],
)
def test_a_failed_worker_is_named_and_the_others_end(tmp_path, how, words):
    with pytest.raises(RuntimeError, match="(?s)launch: rank 1 " + words):
        pydevsync.launch(ranks.fail, 2, args=(how, tmp_path))
    assert not workers_in(tmp_path)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_no_orphan_outlives_the_parent(tmp_path, ending):
    code = (
        "import pydevsync, ranks, signal, sys; signal.signal(2, signal.default_int_handler); "
        "pydevsync.launch(ranks.fail, 2, args=('hang', sys.argv[1]))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], cwd=TESTS, stderr=subprocess.DEVNULL
    ) as parent:
        while len(workers_in(tmp_path)) < 2:
            assert parent.poll() is None
            sleep(0.1)
        parent.send_signal(ending)
    for _ in range(100):
        sleep(0.1 * bool(workers_in(tmp_path)))
    assert not workers_in(tmp_path)


def test_what_cannot_be_pickled_is_refused():
    with pytest.raises(TypeError, match="top level of a file"):
        pydevsync.launch(lambda: 1, 2)
    with pytest.raises(ValueError, match="nprocs is 0"):
        pydevsync.launch(print, 0)
    assert (
        "notebook or prompt"
        in run_python("import pydevsync\ndef f(): pass\npydevsync.launch(f)").stderr
    )


def test_two_torchrun_agents_as_two_nodes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "CUDA_VISIBLE_DEVICES": "",
    }
    agents = [
        subprocess.Popen(
            [*command, f"--node-rank={node}", TESTS / "ranks.py"],
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        for node in range(2)
    ]
    try:
        assert [agent.communicate(timeout=200)[0].splitlines()[-1] for agent in agents] == [
            "[(0, [2.0]), (1, [2.0])]"
        ] * 2
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
