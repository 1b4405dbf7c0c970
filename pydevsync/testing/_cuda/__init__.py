"""The Python half of the virtual GPUs: what only a CUDA build has in ``torch._C``.

torch's own ``torch.cuda`` runs on top of it unchanged. This package is made of torch's private
names, so it is the one place beside _torch_private that uses them.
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


def enable(count: int, bytes_each: int) -> None:
    """Give this process ``count`` virtual GPUs. The library was loaded before torch was."""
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
