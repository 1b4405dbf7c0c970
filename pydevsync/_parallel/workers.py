"""Runs one call on each device, in threads that have the caller's state."""

import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private, _tree
from pydevsync._devices import DeviceLike, current_device, resolve_device
from pydevsync._transport.streams import current_streams, on_streams

Task = Callable[[], Any]
_THREAD_NAME = "pydevsync-replica"


class CallerState:
    """What torch keeps for each thread, and a new thread does not inherit."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.grad = torch.is_grad_enabled()
        self.inference = torch.is_inference_mode_enabled()
        kinds = {"cpu", *(device.type for device in devices)}
        self.autocast = {
            k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)
        }
        self.cache = torch.is_autocast_cache_enabled()
        self.streams = current_streams(devices)
        self.modes = _torch_private.function_modes()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self.cache))
            stack.enter_context(on_streams(self.streams))
            stack.callback(_torch_private.set_function_modes, [])
            _torch_private.set_function_modes(self.modes)
            yield


def _run(task: Task, index: int, device: torch.device) -> Any:
    try:
        with torch.accelerator.device_index(device.index):
            return task()
    except Exception as error:
        place = f"(in replica {index} on device {device})"
        if type(error).__str__ is Exception.__str__ and [str] == list(map(type, error.args)):
            error.args = (f"{error.args[0]}\n{place}",)
        else:
            error.__notes__ = [*getattr(error, "__notes__", ()), place]
        raise


def _work(
    state: CallerState,
    on_failure: Callable[[], None],
    task: Task,
    index: int,
    device: torch.device,
) -> Any:
    try:
        # First, so that no other device is ever current here and gets a context.
        if device.index is not None:
            torch.accelerator.set_device_index(device.index)
        with state.restored():
            return _run(task, index, device)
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
    seen: set[int] = set()
    for index in dict.fromkeys(device.index for device in devices if device.index is not None):
        seed = generators[index].initial_seed()
        if seed in seen:
            generators[index].manual_seed((seed + index * 0x9E3779B97F4A7C15) % 2**64)
        seen.add(generators[index].initial_seed())


def _run_on_new_thread(task: Task) -> concurrent.futures.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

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

    def submit(self, task: Task) -> concurrent.futures.Future[Any]:
        """Start ``task`` on another thread, with the caller's context variables."""
        # The thread lets go of the task before its result is known, so that whoever waits for the
        # result can free the task's replica.
        pending: list[Task] = [functools.partial(contextvars.copy_context().run, task)]

        def run() -> Any:
            return pending.pop()()

        try:
            if self._executor is None:
                self._executor = concurrent.futures.ThreadPoolExecutor(1024, _THREAD_NAME)
            return self._executor.submit(run)
        except RuntimeError as error:
            # Executors take no work once the main thread has ended, though other threads go on.
            if "shutdown" not in str(error):
                raise
        return _run_on_new_thread(run)


def run_in_turn() -> bool:
    """Return whether a tracer, or a checkpoint around the call, needs one order of operations."""
    return _torch_private.is_traced() or _torch_private.has_saved_tensor_hooks()


def run_all(
    pool: Pool,
    tasks: Sequence[Task],
    devices: Sequence[torch.device],
    on_failure: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Run the first task on this thread, and the others in the pool.

    When all have ended, the first error is raised.

    Args:
        on_failure: Called as soon as a task fails, or cannot start, for tasks that wait for others.
    """
    jobs = list(zip(tasks, range(len(tasks)), devices, strict=True))
    if run_in_turn():
        return [_run(*job) for job in jobs]
    state = CallerState(devices)
    futures = [pool.submit(functools.partial(_work, state, on_failure, *job)) for job in jobs[1:]]
    try:
        first = _run(*jobs[0])
    except Exception:
        on_failure()
        concurrent.futures.wait(futures)
        raise
    concurrent.futures.wait(futures)
    return [first, *[future.result() for future in futures]]


def tasks_for(
    targets: Sequence[Callable[..., Any]],
    inputs: Sequence[Any],
    keywords: Sequence[dict[str, Any]] | None,
) -> list[Task]:
    """Bind each target to its arguments, in any of the forms that torch's function takes."""
    if keywords is None:
        keywords = [{}] * len(targets)
    if not len(targets) == len(inputs) == len(keywords):
        raise AssertionError(
            f"parallel_apply: there are {len(targets)} modules, but {len(inputs)} inputs and "
            f"{len(keywords)} kwargs."
        )
    tasks: list[Task] = []
    for target, given, kwargs in zip(targets, inputs, keywords, strict=True):
        args = given if isinstance(given, (list, tuple)) else (given,)
        tasks.append(functools.partial(target, *args, **kwargs))
    return tasks


def _device_of(module: Any, arguments: Any) -> torch.device:
    state = module.parameters() if isinstance(module, torch.nn.Module) else ()
    candidates = [*_tree.flatten(arguments, "parallel_apply", "inputs")[0], *state]
    tensors = [value for value in candidates if isinstance(value, Tensor)]
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), current_device())


def parallel_apply(
    modules: Sequence[Any],
    inputs: Sequence[Any],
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
            device = _device_of(module, (inputs[index], kwargs))
        resolved.append(resolve_device(device, "parallel_apply"))
    separate_generators(resolved)
    return run_all(Pool(), tasks, resolved)
