"""What nvcc makes of the kernels. The emulator cannot see the width of an access."""

import re
import shutil
import subprocess

import pytest

from support.paths import ROOT

WIDE = r"\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "file",
    [
        "loss_forward",
        "loss_backward",
        "loss_in_place",
        "token_statistics",
        "divergence",
        "copy",
        "reduce",
        "fingerprint",
    ],
)
def test_bulk_data_moves_16_bytes_at_a_time(tmp_path, file):
    source, ptx = ROOT / "csrc" / "cuda" / f"{file}.cu", tmp_path / "kernels.ptx"
    command = ["nvcc", "-std=c++17", "-O3", "-arch=sm_90", "-ptx", f"-I{ROOT / 'csrc'}"]
    subprocess.run([*command, source, "-o", ptx], check=True)
    code = ptx.read_text()
    assert re.search(f"ld{WIDE}", code)
    assert file in ("loss_forward", "fingerprint") or re.search(f"st{WIDE}", code)
    assert file in ("copy", "fingerprint") or not re.search(r"ld\.global(\.nc)?\.[ub]8", code)
