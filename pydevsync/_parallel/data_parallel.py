"""``DataParallel``."""

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pydevsync._align.context import auto_align
from pydevsync._align.mode import is_aligning
from pydevsync._collectives.operands import resolve_devices
from pydevsync._devices import DeviceLike, accelerators, resolve_device
from pydevsync._errors import DeviceWarning
from pydevsync._migration import migrate_tensors
from pydevsync._parallel import batching, generation, replicas, workers
from pydevsync._parallel.batching import WHO, Chunks, without_hints
from pydevsync._parallel.survey import Opaque
from pydevsync._parallel.verification import Verification, verify
from pydevsync._tracing import eager

Scalars = str | Callable[..., Any]


class _Runtime(Opaque):
    """What a wrapper keeps between steps. A copy of the wrapper starts with none of it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.warned: set[str] = set()
        self.batching = batching.Batching()
        self.method: str | None = None  # these four belong to the call in progress
        self.is_compiled = False
        self.chunks: Chunks | None = None
        self.active: replicas.Replicas | None = None
        self.restart()

    def restart(self) -> None:
        # By grad mode, since a checkpoint runs its replica again during the backward pass.
        self.replicas: dict[bool, replicas.Replicas] = {}
        self.pool = workers.make_pool(1024)

    def warn(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            warnings.warn(f"{WHO}: {text}", DeviceWarning, stacklevel=2)


def _as_id(device: torch.device) -> Any:
    return device if device.index is None else device.index


def _is_host(device: DeviceLike) -> bool:
    return not isinstance(device, int) and str(device) == "cpu"


class DataParallel(nn.DataParallel[Any]):
    """``torch.nn.DataParallel``, with replicas that behave like the model on one device.

    Arguments may be any trees. What has the batch's length along ``dim`` is cut, lists too, and
    the rest is replicated; :class:`Split` and :class:`Replicated` settle what shapes cannot. The
    model's attributes can be read through the wrapper. With no accelerator it passes through.

    Args:
        scalars: How 0-dim outputs are merged: ``"stack"`` as in torch, ``"mean"`` weighted by
            rows, ``"sum"``, or a mean weighted by what this function returns for the arguments of
            each chunk, such as its count of labels.
        gather_outputs: If False, return a list of the replicas' outputs, each on its device.
        in_dims: The dimension along which each argument is cut, or None where it is replicated: a
            tuple by position, a dict by name or position, or one integer for all. As in
            ``torch.vmap``, an entry may be nested as its argument is.
        out_dims: The same for the output, by position or key.
        check: Whether the first call with a new layout of arguments is tried on one device, to
            find out how to cut it and to warn if no way is right.
    """

    scalars: Scalars = "stack"
    gather_outputs = True
    in_dims: Any = None
    out_dims: Any = None
    check = True
    _has_torchs_name = False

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
                f"{WHO}: scalars is {scalars!r}, but must be 'stack', 'mean', 'sum' or a function."
            )
        batching.check_dims(in_dims, out_dims)
        present = [device for device in accelerators() if device.type != "mps"]
        named = list(present if device_ids is None else device_ids)
        usable = named and (present or all(map(_is_host, named)))
        devices = resolve_devices(named, WHO) if usable else []
        self.module, self.dim, self.device_ids = module, dim, list(map(_as_id, devices))
        self.gather_outputs, vars(self)["scalars"] = gather_outputs, scalars
        vars(self).update(in_dims=in_dims, out_dims=out_dims, check=check)
        self._runtime = _Runtime()
        if not devices:
            return
        self.src_device_obj = devices[0]
        wanted = devices[0] if output_device is None else output_device
        self.output_device = _as_id(resolve_device(wanted, WHO, "output_device"))
        places = {tensor.device for _, tensor in replicas.named_state(module)}
        mapped = any(map(replicas.hook_device, module.modules()))
        if len(devices) == len(places) == 1 and not mapped and torch.device("meta") not in places:
            module.to(devices[0])

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_runtime"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._runtime = _Runtime()

    def forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        return eager(self._step)(None, inputs, kwargs, is_compiled=torch.compiler.is_compiling())

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run another method of the model, such as ``"generate"``, on all devices.

        The sequences that ``generate`` returns are padded to the longest, as on one device.
        """
        if not callable(operator.attrgetter(name)(self.module)):
            raise TypeError(f"{WHO}: {name!r} is no method of the model.")
        return self._step(name, args, kwargs)

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run a batch on one device and on all, and report what differs and the likely cause.

        It works on copies, so weights, gradients, buffers and random state stay as they were.
        """
        if not self.device_ids:
            return Verification([], None)
        devices = resolve_devices(self.device_ids, WHO)
        replicas.check_copyable(self.module, devices[0], WHO)
        return verify(self, devices, args, kwargs)

    def _target(self, module: nn.Module) -> Callable[..., Any]:
        name = self._runtime.method
        return module if name is None else operator.attrgetter(name)(module)

    def _step(
        self,
        method: str | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_compiled: bool = False,
    ) -> Any:
        if not self.device_ids:
            target = self.module if method is None else operator.attrgetter(method)(self.module)
            bare = {key: without_hints(value) for key, value in kwargs.items()}
            output = without_hints(target(*map(without_hints, args), **bare))
            return output if self.gather_outputs else [output]
        runtime, learning = self._runtime, torch.is_grad_enabled()
        with runtime.lock:
            home = resolve_device(self.device_ids[0], WHO)
            kept = runtime.replicas.pop(learning, None)
            if kept is None or not kept.is_current(self.module, home):
                kept = None  # its tensors go before new ones come
                kept = replicas.Replicas(self.module, home)
            runtime.method, runtime.active = method, kept
            runtime.is_compiled = is_compiled
            try:
                output = self._run_chunks(args, kwargs, kept)
            except KeyboardInterrupt:
                runtime.restart()  # the workers may still be using these replicas
                raise
            finally:
                runtime.method = runtime.chunks = runtime.active = None
            if not learning:
                kept.release()
            runtime.replicas[learning] = kept
            return output

    def _run_chunks(self, args: Any, kwargs: Any, kept: replicas.Replicas) -> Any:
        runtime = self._runtime
        if runtime.method == "generate":
            kwargs = generation.with_options_replicated(kwargs, self.module)
        inputs, keywords = self.scatter(args, kwargs, self.device_ids)
        if runtime.chunks is None:  # a subclass has cut them itself
            runtime.chunks = batching.chunks_of(inputs, keywords, self.dim)
        if len(inputs) > 1 and kept.batch_norms:
            runtime.warn(
                "batch norm in training sees only its own chunk, and keeps the first chunk's "
                "statistics. Use GroupNorm, or SyncBatchNorm with pydevsync.launch."
            )
        modules = self.replicate(self.module, self.device_ids[: len(inputs)])
        # What was left on the CPU may turn out to be needed on the device after all.
        strays = kept.has_strays or runtime.chunks.left_on_host
        with auto_align() if strays and not is_aligning() else contextlib.nullcontext():
            outputs = self.parallel_apply(modules, inputs, keywords)
        if kept.lost_a_write():
            runtime.warn(
                "the model writes its own state in forward; only the first chunk's write is kept."
            )
        if not self.gather_outputs:
            return without_hints(outputs)
        if len(self.device_ids) == 1:
            return migrate_tensors(without_hints(outputs[0]), self.output_device)
        if runtime.method == "generate":
            outputs = generation.padded_sequences(outputs, self.module, kwargs)
        return self.gather(outputs, self.output_device)

    def _batching_options(self) -> batching.Options:
        return batching.Options(
            dim=self.dim,
            scalars=self.scalars,
            gather_outputs=self.gather_outputs,
            in_dims=self.in_dims,
            out_dims=self.out_dims,
            check=self.check,
            has_torchs_name=self._has_torchs_name,
        )

    def _step_in_progress(self) -> batching.Step | None:
        runtime = self._runtime
        if runtime.active is None:
            return None
        return batching.Step(
            model=self.module,
            method=runtime.method,
            target=self._target(self.module),
            is_compiled=runtime.is_compiled,
            is_recurrent=runtime.active.is_recurrent,
            is_scripted=runtime.active.is_scripted,
            has_off_device_tensors=runtime.active.has_strays,
            warn=runtime.warn,
        )

    # torch's four steps, which a subclass may override.

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        chunks = self._runtime.batching.split(
            tuple(inputs),
            kwargs or {},
            devices=resolve_devices(device_ids, WHO),
            options=self._batching_options(),
            model=self.module,
            step=self._step_in_progress(),
        )
        self._runtime.chunks = chunks
        return tuple(chunks.args), tuple(chunks.kwargs)

    def replicate(self, module: Any, device_ids: Any) -> list[Any]:
        if (active := self._runtime.active) is None or module is not self.module:
            return replicas.replicate(module, device_ids)
        return active.fill(resolve_devices(device_ids, WHO))

    def parallel_apply(self, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        devices = resolve_devices(self.device_ids[: len(replicas)], WHO)
        tasks = [
            functools.partial(self._target(module), *args, **keywords)
            for module, args, keywords in zip(replicas, inputs, kwargs, strict=True)
        ]
        workers.separate_generators(devices)
        return workers.run_all(self._runtime.pool, tasks, devices)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return self._runtime.batching.merge(
            outputs,
            chunks=self._runtime.chunks,
            device=resolve_device(output_device, WHO, "output_device"),
            options=self._batching_options(),
        )
