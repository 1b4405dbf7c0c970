"""The public ``DataParallel``. It holds the options, and leaves each step to its ``Runtime``."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync._collectives.operands import resolve_devices
from pydevsync._devices import DeviceLike, accelerators, resolve_device
from pydevsync._parallel import attributes, batching, passing_through, placement, replicas, workers
from pydevsync._parallel.batching import Scalars
from pydevsync._parallel.calls import CALLER, Args, Kwargs
from pydevsync._parallel.runtime import Runtime, target_of
from pydevsync._parallel.verification import Verification, verify
from pydevsync._tracing import compile_disabled

# A model may well have attributes of these names, so the wrapper keeps them out of their way.
BATCHING_DEFAULTS: dict[str, Any] = {"in_dims": None, "out_dims": None, "check": True}


def _as_id(device: torch.device) -> Any:
    """Return an accelerator's index, as torch's wrapper stores it, or else the device itself."""
    return device if device.index is None else device.index


def _is_cpu(device: DeviceLike) -> bool:
    return not isinstance(device, int) and str(device) == "cpu"


def _usable_devices(device_ids: Sequence[DeviceLike] | None) -> list[torch.device]:
    """Return the devices to use. There are none if accelerators are named and none is present."""
    # Like torch's class, the wrapper passes through on a Mac's GPU.
    present = [device for device in accelerators() if device.type != "mps"]
    requested = list(present if device_ids is None else device_ids)
    if not requested:
        return []
    if not present and not all(map(_is_cpu, requested)):
        return []
    return resolve_devices(requested, CALLER)


class DataParallel(nn.DataParallel[Any]):
    """``torch.nn.DataParallel``, with replicas that behave like the model on one device.

    Arguments may be any trees. What has the batch's length along ``dim`` is split, lists too,
    and the rest is replicated; :class:`Split` and :class:`Replicated` settle what shapes cannot.
    The model's attributes can be read and written through the wrapper. With no accelerator it calls
    the model directly.

    Args:
        scalars: How 0-dim outputs are merged: ``"stack"`` as in torch, ``"mean"`` weighted by
            rows, ``"sum"``, or a mean weighted by what this function returns for the arguments of
            each chunk, such as its count of labels.
        gather_outputs: If False, return a list of the replicas' outputs, each on its device.
        in_dims: The dimension along which each argument is split, or None where it is replicated:
            a tuple by position, a dict by name or position, or one integer for all. As in
            ``torch.vmap``, an entry may be nested as its argument is.
        out_dims: The same for the output, by position or key.
        check: Whether the first call with a new layout of arguments is tried on one device, to
            find out how to split it and to warn if no way is right.
    """

    # A pickle that torch or an earlier release wrote lacks some of these.
    dim = 0
    scalars: Scalars = "stack"
    gather_outputs = True
    _batching_keywords = BATCHING_DEFAULTS

    _has_torchs_name = False  # True in the subclass that ``install`` uses
    _reads_model = True  # False on an instance inside ``_hiding_model``

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        *,
        scalars: Scalars = "stack",
        gather_outputs: bool = True,
        in_dims: Any = None,
        out_dims: Any = None,
        check: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        if not (callable(scalars) or scalars in ("stack", "mean", "sum")):
            raise ValueError(
                f"{CALLER}: scalars is {scalars!r}, but must be 'stack', 'mean', 'sum' or a "
                "function."
            )
        batching.check_dims(in_dims, out_dims)
        devices = _usable_devices(device_ids)
        self.module = module
        self.dim = dim
        self.device_ids = list(map(_as_id, devices))
        self.gather_outputs = gather_outputs
        vars(self)["scalars"] = scalars  # a module given here is no child of the wrapper
        self._batching_keywords = {"in_dims": in_dims, "out_dims": out_dims, "check": check}
        if not devices:
            return
        self.src_device_obj = devices[0]
        if output_device is None:
            output_device = devices[0]
        self.output_device = _as_id(resolve_device(output_device, CALLER, "output_device"))
        # torch moves the model if there is one device. One that is spread must stay as it is.
        has_device_map = any(map(placement.device_map_device, module.modules()))
        if len(devices) == 1 and not has_device_map:
            model_devices = placement.devices_of(module)
            if model_devices and not placement.is_spread(model_devices):
                module.to(devices[0])

    @property
    def _runtime(self) -> Runtime:
        # It is made on demand, since a copy or a subclass may not go through ``__init__``.
        runtime = vars(self).get("_runtime")
        if runtime is None:
            runtime = vars(self).setdefault("_runtime", Runtime())  # another thread may be first
        return runtime

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in super().__getstate__().items() if key != "_runtime"}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Free the replicas if ``to``, ``cpu``, ``half`` or the like has changed the model."""
        before = placement.formats_of(self)
        result = super()._apply(*args, **kwargs)
        if placement.formats_of(self) != before:
            self._runtime.free_replicas()
        return result

    def forward(self, /, *inputs: object, **kwargs: object) -> Any:
        if not self.device_ids:
            return self._pass_through(self.module, inputs, kwargs)
        is_compiled = torch.compiler.is_compiling()
        return compile_disabled(_run_step)(
            self, inputs, kwargs, method=None, is_compiled=is_compiled
        )

    def call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Run another method of the model, such as ``"generate"``, on all devices.

        The sequences that ``generate`` returns are padded to the longest, as on one device.
        """
        target = target_of(self.module, name)
        if not callable(target):
            raise TypeError(f"{CALLER}: {name!r} is no method of the model.")
        if not self.device_ids:
            return self._pass_through(target, args, kwargs)
        return _run_step(self, args, kwargs, method=name, is_compiled=False)

    def verify(self, /, *args: object, **kwargs: object) -> Verification:
        """Run a batch on one device and on all, and report what differs and the likely cause.

        It works on copies, so the model, what its hooks have collected and the random state stay
        as they were.
        """
        if not self.device_ids:
            return Verification([], None)
        devices = resolve_devices(self.device_ids, CALLER)
        primary_device = self._runtime.choose_primary_device(self, devices)
        if primary_device is None:
            return Verification([], None)
        placement.check_copyable(self.module, CALLER)
        return verify(self, placement.starting_from(primary_device, devices), args, kwargs)

    def _pass_through(self, target: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        output = passing_through.call(target, args, kwargs, is_thorough=not self._has_torchs_name)
        return output if self.gather_outputs else [output]

    def _batching_options(self) -> batching.Options:
        return batching.Options(
            dim=self.dim,
            scalars=self.scalars,
            gather_outputs=self.gather_outputs,
            has_torchs_name=self._has_torchs_name,
            **self._batching_keywords,
        )

    def _overrides(self, name: str) -> bool:
        """Return whether a subclass has replaced this method."""
        return getattr(type(self), name) is not getattr(DataParallel, name)

    # torch's four parts of a step, which a subclass may override.

    def scatter(
        self,
        inputs: Sequence[object] | None,
        kwargs: Kwargs | None,
        device_ids: Sequence[DeviceLike],
    ) -> Any:
        """Split a call, and return the ``args`` and the ``kwargs`` of each device's chunk."""
        runtime = self._runtime
        chunks = runtime.batching.split(
            tuple(inputs or ()),
            kwargs or {},
            devices=runtime.resolve_devices(device_ids),
            options=self._batching_options(),
            model=self.module,
            step=runtime.describe_step(self.module),
        )
        runtime.chunks = chunks
        return tuple(chunks.args), tuple(chunks.kwargs)

    def replicate(self, module: nn.Module, device_ids: Sequence[DeviceLike]) -> list[Any]:
        """Return a replica for each device. Within a step, the first is the model itself."""
        runtime = self._runtime
        step = runtime.step
        if step is None or module is not self.module:
            return replicas.replicate(module, device_ids)
        return step.replicas.fill(runtime.resolve_devices(device_ids), runtime.cache.resident)

    def parallel_apply(
        self,
        replicas: Sequence[nn.Module],
        inputs: Sequence[object],
        kwargs: Sequence[Kwargs] | None,
    ) -> list[Any]:
        """Run each replica on its chunk, all at once, and return their outputs."""
        runtime = self._runtime
        step = runtime.step
        method = None if step is None else step.method
        device_ids = self.device_ids if step is None else step.device_ids
        targets = [target_of(replica, method) for replica in replicas]
        tasks = workers.tasks_for(targets, inputs, kwargs)
        return runtime.run_tasks(tasks, runtime.resolve_devices(device_ids[: len(tasks)]))

    def gather(self, outputs: Sequence[object], output_device: DeviceLike) -> Any:
        """Merge the replicas' outputs into the one that a single device would have given."""
        return self._runtime.batching.merge(
            outputs,
            chunks=self._runtime.chunks,
            device=resolve_device(output_device, CALLER, "output_device"),
            options=self._batching_options(),
        )

    # The model's attributes.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__") or not self._reads_model:
                raise
        return self._read_from_model(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # ``mock.patch`` restores an attribute by deleting it and then setting it again.
        if name in self._runtime.deleted_attributes:
            self._runtime.deleted_attributes.remove(name)
            setattr(self.module, name, value)
        elif attributes.is_meant_for_model(self, name, value):
            self._write_to_model(name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if attributes.belongs_to_model(self, name) and not self._has_torchs_name:
            delattr(self.module, name)
            self._runtime.deleted_attributes.add(name)
        else:
            super().__delattr__(name)

    def _read_from_model(self, name: str) -> object:
        return getattr(self.module, name)

    def _write_to_model(self, name: str, value: object) -> None:
        setattr(self.module, name, value)

    @contextlib.contextmanager
    def _hiding_model(self) -> Iterator[None]:
        """Hide the model's attributes, since torch refuses to register a name that can be read."""
        vars(self)["_reads_model"] = False
        try:
            yield
        finally:
            vars(self).pop("_reads_model", None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with self._hiding_model():
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        with self._hiding_model():
            super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        with self._hiding_model():
            super().add_module(name, module)


def _run_step(
    wrapper: DataParallel, args: Args, kwargs: Kwargs, *, method: str | None, is_compiled: bool
) -> object:
    """Run a step. The runtime is read in here, out of the reach of torch.compile."""
    return wrapper._runtime.run_step(wrapper, args, kwargs, method=method, is_compiled=is_compiled)
