"""Programs whose children end in various ways. They do not import torch.

Usage: children.py PROGRAM START_METHOD [ARGUMENTS]

PROGRAM names a function under "What parents do", and an argument often one of what children do.
"""

import concurrent.futures
import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import time
from os import kill
from pathlib import Path

SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(200)"]

# What children do.


def raises():
    raise ValueError("cannot read " + os.fsdecode(b"\xff.jpg"))


def raises_after_a_moment():
    time.sleep(0.2)
    raises()


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def is_interrupted():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(200)


def raises_with_a_full_queue():
    """Python waits for the queue to be read before it lets the child end."""
    queue = multiprocessing.Queue()
    queue.put(bytes(1 << 20))
    raises()


def is_killed_beside_its_own_child():
    """The grandchild keeps the child's sentinel open."""
    if os.fork() == 0:
        time.sleep(200)
    is_killed()


def has_a_child_that_is_killed():
    blocked(multiprocessing, "is_killed")


def sleeps(ready):
    ready.set()
    time.sleep(200)


def exits_while_handling_an_error():
    try:
        raises()
    except ValueError:
        sys.exit(1)


class CallsWhenUnpickled:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ()


class Subclass(multiprocessing.Process):
    def run(self):
        print("attributes:", sorted(vars(self)), flush=True)
        raises()


def start_descendants(folder):
    """Start a process of each kind that is hard to find, and name a file after each."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids = [os.getpid(), subprocess.Popen(SLEEPER, start_new_session=True).pid]
    shell = subprocess.run(["sh", "-c", "sleep 200 >&- & echo $!"], stdout=subprocess.PIPE)
    pids.append(int(shell.stdout))
    forked = os.fork()
    if forked == 0:
        os.setsid()
        time.sleep(200)
        os._exit(0)
    for pid in [*pids, forked]:
        Path(folder, str(pid)).touch()


def start_descendant_without_environment(folder):
    Path(folder, str(subprocess.Popen(SLEEPER, env={}).pid)).touch()


def starts_descendants_and(ending, folder):
    start_descendants(folder)
    globals()[ending]()


# What parents do.


def blocked(context, child):
    queue = context.Queue()
    context.Process(target=globals()[child], name="worker").start()
    queue.get()


def blocked_in_start(context, child):
    """The arguments are more than a pipe holds, and the child ends before it has read them."""
    arguments = (CallsWhenUnpickled(globals()[child]), bytes(1 << 20))
    context.Process(target=print, args=arguments, name="worker").start()
    time.sleep(200)


def joins(context, child):
    process = context.Process(target=globals()[child], name="worker")
    process.start()
    process.join()
    print("exit code:", process.exitcode)


def joins_subclass(context):
    process = Subclass()
    process.start()
    process.join()


def collects_late(context):
    """Wait for the report, and only then ask how the child ended."""
    process = context.Process(target=is_killed)
    process.start()
    input()
    if context.get_start_method() == "forkserver":
        multiprocessing.connection.wait([process.sentinel])
        print(process.exitcode)
    else:
        _, status = os.waitpid(process.pid, 0)
        print(os.waitstatus_to_exitcode(status))


def sends_another_signal(context):
    process = start_sleeper(context)
    os.kill(process.pid, signal.SIGCONT)
    subprocess.run(["sh", "-c", f"kill -TERM {process.pid}"], check=True)
    process.join()


def start_sleeper(context, **options):
    ready = context.Event()
    process = context.Process(target=sleeps, args=(ready,), **options)
    process.start()
    ready.wait()
    return process


def signal_own_group():
    signal.signal(signal.SIGUSR1, lambda *_: None)
    os.killpg(os.getpgrp(), signal.SIGUSR1)


def ends_children_on_purpose(context):
    processes = [
        context.Process(target=int),
        context.Process(target=sys.exit, args=(3,)),
        context.Process(target=os._exit, args=(4,)),
        context.Process(target=exits_while_handling_an_error),
        context.Process(target=os.kill, args=(os.getpid(), 0)),
    ]
    for process in processes:
        process.start()
    for end in (
        lambda process: process.terminate(),
        lambda process: process.kill(),
        lambda process: os.kill(process.pid, signal.SIGHUP),
        lambda process: kill(process.pid, signal.SIGUSR2),
    ):
        processes.append(start_sleeper(context))
        end(processes[-1])
    for process in processes:
        process.join()
    print([process.exitcode for process in processes])

    with context.Pool(2) as pool, contextlib.suppress(ValueError):
        pool.apply_async(time.sleep, (200,))
        pool.apply(raises)
    with concurrent.futures.ProcessPoolExecutor(2, context) as executor:
        print(list(executor.map(abs, [-1, -2])))
    with context.Manager() as manager:
        print(manager.list([1]))
    start_sleeper(context, daemon=True)
    print(threading.active_count(), signal.getsignal(signal.SIGCHLD))


def signals_its_group(context):
    process = start_sleeper(context)
    signal_own_group()
    process.join()
    print(process.exitcode)


def interrupts(context):
    # A shell's background job starts with the signal ignored, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start_sleeper(context)
    os.kill(process.pid, signal.SIGINT)
    process.join()


def forks_and_waits_for_a_signal(context):
    """Python 3.12 and later warn of a fork in a process that has a second thread."""
    start_sleeper(context, daemon=True)
    start_sleeper(context, daemon=True)
    if os.fork() == 0:
        os._exit(0)
    # A signal that the main thread blocks would kill the process if another thread took it.
    time.sleep(0.2)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.2)
    print(signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1)


def blocked_among_descendants(context, ending, folder):
    print("printed before the failure")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    start_descendant_without_environment(folder)
    queue = context.Queue()
    process = context.Process(target=starts_descendants_and, args=(ending, folder))
    process.start()
    print("printed after the start")
    queue.get()


def blocked_holding_the_gil(context):
    context.Process(target=raises_after_a_moment).start()
    ctypes.PyDLL(None).sleep(200)


def blocked_with_stderr_captured(context, child):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    blocked(context, child)


def blocked_on_a_program(context, child):
    subprocess.run([sys.executable, __file__, "blocked", "fork", child], capture_output=True)


def blocked_with_shared_memory(context):
    from multiprocessing.shared_memory import SharedMemory

    memory = SharedMemory(create=True, size=8)
    print(memory.name)
    blocked(context, "raises")


if __name__ == "__main__":
    program, method, *arguments = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    multiprocessing.set_start_method(method)
    globals()[program](multiprocessing.get_context(method), *arguments)
