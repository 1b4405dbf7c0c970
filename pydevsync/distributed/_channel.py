"""Carries a few bytes from each rank of a group to all the others, without using a device.

A group with no back end for the host gets a gloo back end beside it. ``new_group`` cannot make
that one, since it needs the ranks outside the group too. So it is built on the group's own store.
"""

import datetime
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

from pydevsync import _torch_private
from pydevsync._backends import CPU
from pydevsync._errors import DeviceWarning

# The ranks have just met when they connect, so a longer wait means that they cannot.
_CONNECT_TIMEOUT = datetime.timedelta(seconds=60)
_CONNECTED = b"\1"
_FAILED = b"\0"


def gather_bytes(
    backend: Any,
    data: bytes,
    device: torch.device,
    options: "dist.AllToAllOptions",
) -> list[bytes]:
    """Return each rank's bytes, which all have one length, through buffers on this device.

    It is an all-to-all of copies, since gloo takes one step for that, and a ring for an all-gather.

    Args:
        backend: A process group, or a bare gloo back end, whose methods torch's stubs omit.
    """
    if backend.size() == 1:
        return [data]
    copies = bytearray(data) * backend.size()
    received_bytes = bytearray(len(copies))
    sent = torch.frombuffer(copies, dtype=torch.uint8)
    received = torch.frombuffer(received_bytes, dtype=torch.uint8)
    # The two empty lists of sizes ask for equal pieces.
    if device == CPU:
        backend.alltoall_base(received, sent, [], [], options).wait()
    else:
        on_device = received.to(device)
        backend.alltoall_base(on_device, sent.to(device), [], [], options).wait()
        received.copy_(on_device)
    joined = bytes(received_bytes)
    length = len(data)
    return [joined[start : start + length] for start in range(0, len(joined), length)]


class Channel:
    """The way that one group's messages take. It must not keep the group alive."""

    def __init__(self) -> None:
        self._gloo: dist.ProcessGroupGloo | None = None
        self._options = dist.AllToAllOptions()

    @property
    def has_own_backend(self) -> bool:
        return self._gloo is not None

    def gather(self, group: dist.ProcessGroup, device: torch.device, data: bytes) -> list[bytes]:
        """Return each rank's bytes. ``device`` is where the group's own back end wants them."""
        if self._gloo is None:
            return gather_bytes(group, data, device, self._options)
        return gather_bytes(self._gloo, data, CPU, self._options)

    def connect(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Give the channel a gloo back end of its own, unless one of the ranks cannot have it."""
        # A store may outlive its group, and still hold the addresses of an earlier back end. So
        # the keys get a random prefix, which the first rank chooses.
        token = self.gather(group, device, os.urandom(8))[0].hex()
        gloo = None
        problem = "another rank could not connect"
        try:
            store = dist.PrefixStore(f"pydevsync/{token}/", group.get_group_store())  # type: ignore[attr-defined]
            gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), _CONNECT_TIMEOUT)
        except (RuntimeError, AttributeError) as error:
            problem = str(error)
        answers = self.gather(group, device, _FAILED if gloo is None else _CONNECTED)
        if _FAILED not in answers:
            self._gloo = gloo
            self._options.timeout = _torch_private.group_timeout(group, device)
        elif device != CPU:
            warnings.warn(
                f"pydevsync: gloo cannot connect the ranks ({problem:.200}), so they compare their "
                f"calls on {device}, and the host waits for it each time. Set GLOO_SOCKET_IFNAME "
                "to a network interface that all the ranks can reach.",
                DeviceWarning,
                stacklevel=2,
            )
