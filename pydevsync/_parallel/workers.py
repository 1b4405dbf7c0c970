"""Runs one call on each device, in threads that have the caller's state."""

import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private, _tree
from pydevsync._devices import DeviceLike, current_device, resolve_device
from pydevsync._transport.streams import current_streams, on_streams

Task = Callable[[], object]
_Result = TypeVar("_Result")
_THREAD_NAME = "pydevsync-replica"
# Tasks may wait for each other, so none may have to wait for a thread. Idle threads are reused.
_MAX_THREADS = 1024
# 2^64 divided by the golden ratio. Its multiples are far apart.
_SEED_INCREMENT = 0x9E3779B97F4A7C15


class CallerState:
    """What torch keeps for each thread, and a new thread does not inherit."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._inference_mode = torch.is_inference_mode_enabled()
        device_types = {"cpu", *(device.type for device in devices)}
        self._autocast_dtypes = {
            device_type: torch.get_autocast_dtype(device_type)
            for device_type in device_types
            if torch.is_autocast_enabled(device_type)
        }
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._streams = current_streams(devices)
        self._function_modes = _torch_private.function_modes()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give this state to a worker thread for a block, and leave it with no function modes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference_mode))
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            for device_type, dtype in self._autocast_dtypes.items():
                autocast = torch.autocast(device_type, dtype, cache_enabled=self._autocast_cache)
                stack.enter_context(autocast)
            stack.enter_context(on_streams(self._streams))
            stack.callback(_torch_private.set_function_modes, [])
            _torch_private.set_function_modes(self._function_modes)
            yield


class _Job(NamedTuple):
    """A task, and where it runs."""

    task: Task
    replica_index: int
    device: torch.device


def _add_note(error: Exception, note: str) -> None:
    """Add a line to an error's message, or to its notes if it does not have a simple message."""
    has_one_string = len(error.args) == 1 and type(error.args[0]) is str
    if has_one_string and type(error).__str__ is Exception.__str__:
        error.args = (f"{error.args[0]}\n{note}",)
    else:
        # Python 3.10 has no ``add_note``.
        error.__notes__ = [*getattr(error, "__notes__", ()), note]


def _run_job(job: _Job) -> object:
    """Run a task with its device current. An error comes to say where it was raised."""
    try:
        with torch.accelerator.device_index(job.device.index):
            return job.task()
    except Exception as error:
        _add_note(error, f"(in replica {job.replica_index} on device {job.device})")
        raise


def _run_job_in_worker(job: _Job, state: CallerState, on_failure: Callable[[], None]) -> object:
    try:
        # This comes first, so that no other device is ever current here and gets a context.
        if job.device.index is not None:
            torch.accelerator.set_device_index(job.device.index)
        with state.restored():
            return _run_job(job)
    except BaseException:
        on_failure()
        raise


def separate_generators(devices: Sequence[torch.device]) -> None:
    """Give a new seed to each GPU that has another's, as all have after ``torch.manual_seed``.

    Every replica would draw the same dropout mask otherwise.
    """
    generators = getattr(torch.get_device_module(devices[-1]), "default_generators", ())
    if not generators:
        return
    indices = [device.index for device in devices if device.index is not None]
    taken_seeds: set[int] = set()
    for index in dict.fromkeys(indices):  # a device may be named twice
        generator = generators[index]
        seed = generator.initial_seed()
        if seed in taken_seeds:
            generator.manual_seed((seed + index * _SEED_INCREMENT) % 2**64)
        taken_seeds.add(generator.initial_seed())


def _run_on_new_thread(task: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME).start()
    return future


class Pool:
    """Threads that start when they are needed, and end with the pool."""

    def __init__(self) -> None:
        self._executor: concurrent.futures.Executor | None = None

    def submit(self, task: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
        """Start ``task`` on another thread, with the caller's context variables."""
        # The executor holds ``run`` until after the result is known. So ``run`` takes the task out
        # of this list, and whoever waits for the result can then free the task's replica.
        pending: list[Callable[[], _Result]] = [
            functools.partial(contextvars.copy_context().run, task)
        ]

        def run() -> _Result:
            task_in_context = pending.pop()
            return task_in_context()

        try:
            if self._executor is None:
                self._executor = concurrent.futures.ThreadPoolExecutor(
                    max_workers=_MAX_THREADS, thread_name_prefix=_THREAD_NAME
                )
            return self._executor.submit(run)
        except RuntimeError as error:
            # Executors take no work once the main thread has ended, though other threads go on.
            if "shutdown" not in str(error):
                raise
        return _run_on_new_thread(run)


def must_run_in_turn() -> bool:
    """Return whether a tracer, or a checkpoint around the call, needs one order of operations."""
    return _torch_private.is_traced() or _torch_private.has_saved_tensor_hooks()


def run_all(
    pool: Pool,
    tasks: Sequence[Task],
    devices: Sequence[torch.device],
    on_failure: Callable[[], None] = lambda: None,
) -> list[object]:
    """Run the first task on this thread, and the others in the pool.

    When all have ended, the first error is raised.

    Args:
        on_failure: Called as soon as a task fails, or cannot start, for tasks that wait for others.
    """
    jobs = [
        _Job(task, index, device)
        for index, (task, device) in enumerate(zip(tasks, devices, strict=True))
    ]
    if must_run_in_turn():
        return [_run_job(job) for job in jobs]
    state = CallerState(devices)
    futures = [
        pool.submit(functools.partial(_run_job_in_worker, job, state, on_failure))
        for job in jobs[1:]
    ]
    try:
        first_result = _run_job(jobs[0])
    except Exception:
        on_failure()
        concurrent.futures.wait(futures)
        raise
    concurrent.futures.wait(futures)
    # In a generator, a task's StopIteration would turn into a RuntimeError.
    other_results = [future.result() for future in futures]
    return [first_result, *other_results]


def tasks_for(
    targets: Sequence[Callable[..., object]],
    inputs: Sequence[object],
    kwargs_by_target: Sequence[dict[str, object]] | None,
) -> list[Task]:
    """Bind each target to its arguments, in any of the forms that torch's function takes."""
    if kwargs_by_target is None:
        kwargs_by_target = [{}] * len(targets)
    if not len(targets) == len(inputs) == len(kwargs_by_target):
        raise AssertionError(
            f"parallel_apply: there are {len(targets)} modules, but {len(inputs)} inputs and "
            f"{len(kwargs_by_target)} kwargs."
        )
    tasks: list[Task] = []
    for target, args_or_value, kwargs in zip(targets, inputs, kwargs_by_target, strict=True):
        args = args_or_value if isinstance(args_or_value, (list, tuple)) else (args_or_value,)
        tasks.append(functools.partial(target, *args, **kwargs))
    return tasks


def _default_device(module: object, arguments: object) -> torch.device:
    """Return the first accelerator of the arguments or the parameters, or else the current one."""
    leaves, _ = _tree.flatten(arguments, "parallel_apply", "inputs")
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if isinstance(module, torch.nn.Module):
        tensors += module.parameters()
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), current_device())


def parallel_apply(
    modules: Sequence[Callable[..., object]],
    inputs: Sequence[object],
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: Sequence[DeviceLike | None] | None = None,
) -> list[Any]:
    """Call each module with its inputs, all at once, as torch's function of this name does.

    Each runs with the caller's grad mode, inference mode, autocast, streams and function modes,
    and with its own device current: by default that of its inputs.
    """
    tasks = tasks_for(modules, inputs, kwargs_tup)
    if devices is not None and len(devices) != len(modules):
        raise AssertionError(
            f"parallel_apply: there are {len(modules)} modules, but {len(devices)} devices."
        )
    if not tasks:
        return []
    resolved = []
    for index, module in enumerate(modules):
        device = None if devices is None else devices[index]
        if device is None:
            kwargs = None if kwargs_tup is None else kwargs_tup[index]
            device = _default_device(module, (inputs[index], kwargs))
        resolved.append(resolve_device(device, "parallel_apply"))
    separate_generators(resolved)
    return run_all(Pool(), tasks, resolved)
