"""An object in another process, so that a hang or a crash there costs one call and not the run."""

import collections
import contextlib
import functools
import importlib
import io
import linecache
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import jax
import psutil

from pallas_spec.dispatch.call import Op
from pallas_spec.tuning.formatting import one_line

START_SECONDS = 180
IDLE_SHARE = 0.02  # Of a core. Threads that only wait take less.


class Fault(Exception):
    """A call raised, hung or killed its process, which is then gone. Or it could not be sent."""


class Worker:
    """Holds `build()` in a new process."""

    def __init__(self, build: Callable[[], Any], environment: Mapping[str, str]) -> None:
        self._pipe, child_end = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({child_end.fileno()})"],
                env={**os.environ, **environment, "PYTHONPATH": path},
                pass_fds=[child_end.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends the whole group.
            )
        self._timeouts: collections.deque[float] = collections.deque()  # For each message not yet answered.
        with self._guarded():
            self.post(build, START_SECONDS)

    @property
    def alive(self) -> bool:
        return not self._pipe.closed

    def post(self, message: object, timeout: float) -> None:
        """Asks for a call, given as (method, arguments), without waiting for it."""
        data = _dumps(message)
        with self._guarded():
            self._pipe.send_bytes(data)
            self._timeouts.append(timeout)

    def wait(self, deadline: float, idle: float = math.inf) -> Any:
        """Waits for all that was posted, and returns the last result.

        Work that should keep a core busy has hung once it has used none for `idle` seconds.
        """
        result = None
        with self._guarded():
            while self._timeouts:
                timeout = min(self._timeouts.popleft(), max(deadline - time.monotonic(), 0), 1e6)
                self._await_answer(timeout, idle)
                error, result = self._pipe.recv()
                if error:
                    raise Fault(error)  # A CUDA error spoils the process for good.
        return result

    def _await_answer(self, timeout: float, idle: float) -> None:
        end, used = time.monotonic() + timeout, -math.inf
        while not self._pipe.poll(min(max(end - time.monotonic(), 0), idle)):
            if time.monotonic() >= end:
                raise Fault(f"it hung: no answer in {timeout:.3g} s")
            before, used = used, self._cpu_seconds()
            if abs(used - before) < IDLE_SHARE * idle:
                raise Fault(f"it hung: idle for {idle:.3g} s")

    def _cpu_seconds(self) -> float:
        """Returns the CPU time of the process and its children, in which compilers run."""
        process, total = psutil.Process(self._process.pid), 0.0
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(member.cpu_times()[:4])
        return total

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            try:
                yield
            except (EOFError, ConnectionError):
                raise Fault(self._crash_message()) from None
        except BaseException:
            self.close()
            raise

    def _crash_message(self) -> str:
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ": ".join([f"it crashed ({how})", *map(one_line, lines[-1:])])

    def close(self) -> None:
        if not self.alive:
            return
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()  # Its GPU memory is free only once it has gone.
        self._pipe.close()
        self._log.close()


def serve(descriptor: int) -> None:
    """Runs the worker's loop. It exits when the parent's death closes its standard input, even in a hang."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    pipe, served = Connection(descriptor), None
    while True:
        data = pipe.recv_bytes()
        try:
            message, result = pickle.loads(data), None
            if served is None:
                served = message()
            else:
                result = getattr(served, message[0])(*message[1])
            pipe.send((None, result))
        except Exception as error:
            pipe.send((one_line(error), None))


def _dumps(message: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(message)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise Fault(
            f"it cannot be sent to a worker process ({one_line(error)}). "
            f"Define the op at the top level of an importable module"
        ) from None
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Sends ops and decorated functions by their global name, if any, as they are compared by identity."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Op | jax.custom_jvp | jax.custom_vjp | _JITTED) and (name := _global_name(obj)):
            return _imported, name
        if type(obj).__name__ == "JITFunction":  # A Triton kernel, which holds a lock.
            name, file = _global_name(obj), obj.fn.__code__.co_filename
            return (_imported, name) if name else (_triton_kernel, (obj.fn, file, linecache.getlines(file)))
        if isinstance(obj, _CACHED) and not _global_name(obj):
            return functools.cache, (obj.__wrapped__,)
        return super().reducer_override(obj)


_JITTED: Any = type(jax.jit(lambda: None))
_CACHED: Any = type(functools.cache(lambda: None))


def _global_name(obj: object) -> tuple[str, str] | None:
    for module_name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        if not module_name.endswith("main__") and members.get("__spec__"):
            for name, value in list(members.items()):
                if value is obj:
                    return module_name, name
    return None


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _triton_kernel(fn: Any, file: str, lines: list[str]) -> Any:
    """Rebuilds a Triton kernel of a script or a notebook, with the source that Triton compiles from."""
    linecache.cache[file] = (0, None, lines, file)
    fn.__code__ = fn.__code__.replace(co_filename=file)
    return importlib.import_module("triton").jit(fn)
