"""What install(ddp=True) repairs. The checks that need two ranks are in repaired_ranks.py."""

import os
import re
import socket
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import pydevsync
from pydevsync._align.missing import devices, log
from support import repaired_ranks

pytestmark = [pytest.mark.virtual, pytest.mark.timeout(180)]

NO_GROUP = "Default process group has not been initialized"


@pytest.fixture(scope="module")
def outcomes():
    return pydevsync.launch(repaired_ranks.run_checks, 2)


@pytest.mark.parametrize("name", repaired_ranks.CHECKS)
def test_on_two_cpu_ranks(outcomes, name):
    for outcome in outcomes:
        assert not outcome[name], outcome[name]


@pytest.fixture
def installed(monkeypatch):
    for variable in list(os.environ):
        if variable.endswith(("RANK", "SIZE")) or variable.startswith(("SLURM_", "MASTER_")):
            monkeypatch.delenv(variable)
    monkeypatch.setattr(log, "_repairs", {})
    pydevsync.install()
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    pydevsync.uninstall()


@pytest.mark.parametrize(
    "environment",
    [{}, {"WORLD_SIZE": "1", "RANK": "0"}, {"SLURM_NTASKS": "1", "LOCAL_RANK": "-1"}],
    ids=str,
)
def test_a_lone_process_gets_a_group_of_one_rank(installed, capsys, environment):
    model = nn.Linear(2, 1)
    with mock.patch.dict(os.environ, environment):
        wrapper = DDP(model)
    stderr = capsys.readouterr().err
    assert stderr == "pydevsync: DDP has no process group; starting a group of one rank.\n"
    wrapper(torch.ones(3, 2)).sum().backward()
    assert dist.get_world_size() == 1
    assert model.weight.grad.tolist() == [[3, 3]]
    assert [repair.file for repair in log.repairs()] == [__file__]


@pytest.mark.parametrize(
    "environment",
    [
        {"WORLD_SIZE": "2", "RANK": "0"},
        {"WORLD_SIZE": "1", "RANK": "1"},
        {"LOCAL_RANK": "1"},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"PMI_SIZE": "2"},
    ],
    ids=str,
)
def test_one_of_several_workers_keeps_torchs_error(installed, environment):
    with mock.patch.dict(os.environ, environment), pytest.raises(ValueError, match=NO_GROUP):
        DDP(nn.Linear(2, 1))


def test_ddp_false_turns_the_repairs_off(installed):
    pydevsync.install(ddp=False)
    with pytest.raises(ValueError, match=NO_GROUP):
        DDP(nn.Linear(2, 1))
    message = "NCCL"
    if torch.__version__ >= "2.16" and torch.backends.cuda.is_built():
        message = "nccl2 requires at least one CUDA device"
    with pytest.raises((RuntimeError, ValueError), match=message):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(ValueError, match="SyncBatchNorm layers only work with GPU"):
        DDP(nn.SyncBatchNorm(2))


@pytest.mark.parametrize("backend", ["nccl", "NCCL", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize(
    ("has_gpu", "reason"), [(False, "needs a GPU"), (True, "has no NCCL")], ids=["no GPU", "GPU"]
)
def test_nccl_becomes_gloo_wherever_it_is_missing(installed, backend, has_gpu, reason):
    with (
        mock.patch.object(devices, "has_cuda", return_value=has_gpu),
        mock.patch.object(dist, "is_nccl_available", return_value=not has_gpu),
        pytest.warns(RuntimeWarning, match=f"uses gloo, because .*{reason}") as seen,
    ):
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0")
        )
    assert dist.get_backend() == "gloo"
    assert seen[0].filename == __file__
    assert [repair.message for repair in log.repairs()] == ["NCCL is missing; using gloo"]


def test_nccl_is_kept_where_it_works(installed):
    pydevsync.uninstall()
    requested_backends = []
    with (
        mock.patch.object(
            dist, "init_process_group", lambda backend: requested_backends.append(backend)
        ),
        mock.patch.object(devices, "has_cuda", return_value=True),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
    ):
        pydevsync.install()
        dist.init_process_group("nccl")
        pydevsync.uninstall()
    assert requested_backends == ["nccl"]


def test_only_a_freed_wrapper_is_announced(installed, capsys):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    wrapper = DDP(nn.Linear(2, 1))
    wrapper(torch.ones(2)).backward()
    assert not capsys.readouterr().err
    output = eval(compile("DDP(nn.Linear(2, 1))(torch.ones(2))", "forward.py", "eval"))
    output.backward()
    assert "pydevsync: a DDP wrapper was freed before backward" in capsys.readouterr().err
    assert [repair.file for repair in log.repairs()] == ["forward.py"]


WORKERS = """
    import multiprocessing, os, sys
    import torch
    from torch.nn.parallel import DistributedDataParallel

    def work(rank, barrier):
        if "MASTER_PORT" in os.environ:
            os.environ["RANK"] = str(rank)
        barrier.wait()
        try:
            model = DistributedDataParallel(torch.nn.Linear(1, 1).cuda(rank))
            model(torch.tensor([rank + 1.0])).backward()
            result = model.module.weight.grad.item()
        except ValueError:
            result = "refused"
        os.write(1, f"<{result}>".encode())
        barrier.wait()

    count = int(sys.argv[1])
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    workers = [context.Process(target=work, args=(rank, barrier)) for rank in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
"""


def run_workers(folder, count, **environment):
    program = folder / "workers.py"
    program.write_text(textwrap.dedent(WORKERS))
    return subprocess.run(
        [sys.executable, "-m", "pydevsync", "run", program, str(count)],
        capture_output=True,
        text=True,
        timeout=90,
        env={**os.environ, **environment},
    )


def test_workers_get_a_group_from_the_environment(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    done = run_workers(tmp_path, 2, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    assert re.findall("<(.*?)>", done.stdout) == ["1.5", "1.5"], done.stderr
    assert done.stderr.count("pydevsync: DDP has no process group; starting one from the env") == 2


@pytest.mark.parametrize(("count", "expected"), [(1, ["1.0"]), (2, ["refused", "refused"])])
def test_only_a_lone_child_gets_a_group_without_an_environment(tmp_path, count, expected):
    done = run_workers(tmp_path, count)
    assert re.findall("<(.*?)>", done.stdout) == expected, done.stderr
