"""The link between a CPU computation and the executor."""

import contextlib
import ctypes
import dataclasses
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from . import ffi
from .driver import Launch
from .execute import execute
from .faults import Fault
from .machine import Options
from .parse import POISON
from .report import Report

# Of a huge result only the end is poisoned, so that the rest takes no memory.
HUGE_BYTES, POISONED_END = 2**30, 2**24
_TARGET = "ptx_executor"


@dataclasses.dataclass(frozen=True)
class Call:
    """A launch in a program. Its buffers are the operands, and then the results that alias none of them."""

    launch: Launch
    operands: Sequence[Any]
    results: Sequence[Any]
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)  # From operand to result.
    zeroed: Collection[int] = ()

    def run(self, operands: Sequence[int], results: Sequence[int], session: "Session") -> None:
        """Works on XLA's own buffers, at these addresses. After an error, it only poisons the results."""
        arrays = [*map(_array, operands, self.operands)]
        for i, (address, aval) in enumerate(zip(results, self.results)):
            if i not in self.aliases.values():
                arrays.append(result := _array(address, aval))
                data = result.reshape(-1).view(np.uint8)
                if i in self.zeroed:
                    data.fill(0)
                else:
                    data[-POISONED_END if len(data) > HUGE_BYTES else 0 :] = POISON
        if not session.errors:
            written = [*self.aliases, *range(len(operands), len(arrays))]
            session.reports.append(execute(self.launch, arrays, written, session.options))


def _array(address: int, aval: Any) -> np.ndarray:
    if jax.dtypes.itemsize_bits(aval.dtype) == 4:  # XLA packs two into a byte.
        aval = jax.ShapeDtypeStruct((-(-aval.size // 2),), np.uint8)
    memory = (ctypes.c_uint8 * (aval.size * aval.dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, aval.dtype).reshape(aval.shape)


@dataclasses.dataclass
class Session:
    options: Options
    thread: ThreadPoolExecutor
    reports: list[Report] = dataclasses.field(default_factory=list)
    errors: list[BaseException] = dataclasses.field(default_factory=list)


_sessions: list[Session] = []
_calls: list[Call] = []


@contextlib.contextmanager
def running(options: Options) -> Iterator[list[Report]]:
    """Errors wait for the end, since XLA would turn them into text."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()  # Started from one of XLA's threads, it too would flush subnormals.
        _sessions.append(current := Session(options, thread))
        try:
            yield current.reports
        finally:
            for array in jax.live_arrays("cpu"):  # Launches may still be queued.
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # That is for its owner to see.
                    array.block_until_ready()
            _sessions.pop()
            if current.errors:
                raise current.errors[0]
    hazards = [
        f"{r.launch.program.name}: {h}" for r in current.reports for h in r.hazards.values() if not h.advisory
    ]
    if hazards:
        raise Fault("\n".join(dict.fromkeys(hazards)))


def emit(ctx: Any, args: Sequence[Any], launch: Launch, **fields: Any) -> Sequence[Any]:
    """Lowers to a call of the executor. `fields` are the optional ones of `Call`."""
    _calls.append(call := Call(launch, ctx.avals_in, ctx.avals_out, **fields))
    rule = jax.ffi.ffi_lowering(_TARGET, operand_output_aliases=call.aliases)
    return rule(ctx, *args, index=np.int64(len(_calls) - 1))


def _handle(index: int, operands: list[int], results: list[int]) -> None:
    if not _sessions:  # Nobody is there to take an error, and the results would be garbage.
        print("A program that was compiled under executing() must run under it.", file=sys.__stderr__)
        os.abort()
    current = _sessions[-1]
    if error := current.thread.submit(_calls[index].run, operands, results, current).exception():
        current.errors.append(error)


ffi.register(_TARGET, _handle)
