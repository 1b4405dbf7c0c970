"""What virtual GPUs cannot imitate gets a clear error."""

import importlib
import subprocess
import sys
import sysconfig

import pytest
import torch
from torch.utils import cpp_extension

pytestmark = pytest.mark.virtual_gpus
# It lasts, since torch 2.10 cannot compile once an operator has been deleted.
LIBRARY = torch.library.Library("cpu_only", "FRAGMENT")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: torch.cuda.CUDAGraph(), "capture a CUDA graph"),
        (lambda: torch.cuda.make_graphed_callables(abs, (torch.ones(1).cuda(),)), "CUDA graph"),
        (lambda: cpp_extension.load("kernels", ["kernels.cu"]), "the CUDA extension 'kernels'"),
        (lambda: torch.cuda.memory_snapshot(), "a snapshot"),
        (lambda: torch.cuda.utilization(), "NVML"),
        (lambda: torch.eye(2).to_sparse_csr().cuda().sin(), "compressed sparse"),
        (lambda: torch.eye(2).cuda().to_sparse_csr(), "compressed sparse"),
    ],
)
def test_a_refusal(attempt, message):
    with pytest.raises(NotImplementedError, match=f"(?i)virtual GPUs cannot .*{message}"):
        attempt()


def test_an_operator_without_a_cuda_kernel_fails_as_on_a_gpu():
    LIBRARY.impl(LIBRARY.define("twice(Tensor x) -> Tensor"), lambda x: x * 2, "CPU")
    with pytest.raises(
        NotImplementedError, match="'cpu_only::twice' with arguments from the 'CUDA'"
    ):
        torch.ops.cpu_only.twice(torch.ones(2).cuda())


def test_a_module_that_links_cuda_is_an_import_error(tmp_path, monkeypatch):
    def link(output, *flags):
        subprocess.run(["cc", "-shared", "empty.c", "-o", output, *flags], cwd=tmp_path, check=True)

    (tmp_path / "empty.c").write_text("")
    # Apple's linker keeps a library that is not used, and has no flag for it.
    keep_unused = [] if sys.platform == "darwin" else ["-Wl,--no-as-needed"]
    link("libc10_cuda.so")
    link("fast_kernels" + sysconfig.get_config_var("EXT_SUFFIX"), "-L.", *keep_unused, "-lc10_cuda")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="cannot run the compiled CUDA extension 'fast_kernels'"):
        importlib.import_module("fast_kernels")


def test_compile_traces_and_says_that_it_makes_no_kernels():
    x = torch.randn(5, device="cuda:1", requires_grad=True)
    with pytest.warns(RuntimeWarning, match="aot_eager"):
        torch.compile(lambda x: x.sin().sum(), fullgraph=True, mode="reduce-overhead")(x).backward()
    torch.testing.assert_close(x.grad, x.cos())
