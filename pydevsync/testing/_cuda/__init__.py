"""The Python half of the virtual GPUs: what only a CUDA build has in ``torch._C``.

torch's own ``torch.cuda`` runs on top of it unchanged. Each file supplies one topic, through its
function ``provide``. They are made of torch's private names, which are not in the table of
``_torch_private``, since the virtual devices are built against one torch.
"""

import os

import torch

from pydevsync._integrations import nccl_rules
from pydevsync._patches import applied, lasting_stack
from pydevsync.testing import _comm, _kernels, _machine
from pydevsync.testing._cuda import (
    groups,
    legacy_types,
    memory,
    nccl,
    refusals,
    runtime,
    storages,
    streams,
)

_patches = lasting_stack()  # which last as long as the process


def _check_accelerator() -> None:
    """Raise unless torch has taken the library's CUDA hooks for its accelerator."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != "cuda":
        raise RuntimeError(
            f"pydevsync: virtual GPUs cannot start, since torch's accelerator is {accelerator}, "
            "and not cuda. Either torch was imported before `pydevsync run` could act, as by a "
            ".pth file, or this build of torch has an accelerator of its own. "
            "pydevsync.testing.enable_virtual_devices works in both cases."
        )


def enable(count: int, bytes_each: int) -> None:
    """Give this process ``count`` virtual GPUs. The library must have been loaded before torch."""
    _check_accelerator()
    # With a GPU, transformers would download compiled kernels for it.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    # The fast path of nn.Transformer makes nested tensors, which these devices lack.
    torch.backends.mha.set_fastpath_enabled(False)
    vars(torch._C).update(_comm.PRIMITIVES)
    _machine.start("cuda")
    _kernels.register_cuda_kernels()
    runtime.provide(count, bytes_each)
    memory.provide(bytes_each)
    streams.provide()
    storages.provide()
    nccl.provide()
    groups.provide()
    refusals.provide()
    _patches.enter_context(applied([*nccl_rules.patches("cuda"), *legacy_types.patches()]))
