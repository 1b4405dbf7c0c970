"""Saves and replays the random number generators of the CPU and of all of a model's devices."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pydevsync._backends import CPU

# Autograd replays checkpoints on a thread for each device, and they share the generators.
_replay_lock = threading.RLock()


def _get_rng_state(device: torch.device) -> Tensor:
    if device == CPU:
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_rng_state(device: torch.device, state: Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class RandomStates:
    """The states of the generators at the start of a checkpoint.

    torch keeps only those of its inputs' devices, but the first layer of a stage has its input on
    the device before.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._states = {device: _get_rng_state(device) for device in (CPU, *devices)}

    def refresh(self) -> None:
        """Replace the saved states by the present ones."""
        self._states = {device: _get_rng_state(device) for device in self._states}

    def are_current(self) -> bool:
        """Return whether no number has been drawn since the states were saved."""
        return not self._outdated_states()

    def drop_unchanged(self) -> None:
        """Keep only the states of the generators that have been drawn from since."""
        self._states = self._outdated_states()

    def _outdated_states(self) -> dict[torch.device, Tensor]:
        return {
            device: state
            for device, state in self._states.items()
            if not state.equal(_get_rng_state(device))
        }

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again in the block, and leave the generators as they are."""
        with contextlib.ExitStack() as stack:
            if self._states:
                stack.enter_context(_replay_lock)
            for device, state in self._states.items():
                stack.callback(_set_rng_state, device, _get_rng_state(device))
                _set_rng_state(device, state)
            yield
