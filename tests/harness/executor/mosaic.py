"""Lowers Mosaic GPU kernels on the CPU: each is compiled for an absent H100, and its PTX is executed."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from harness import compiler, mosaic_dump

from .driver import Launch
from .host import trace_launch
from .parse import Program
from .session import emit


def lower(ctx: Any, *args: Any, **params: Any) -> Sequence[Any]:
    if "cpu" not in ctx.module_context.platforms:
        return mosaic_dump.lower_for_cuda(ctx, *args, **params)
    aliases = dict(params["input_output_aliases"])
    aliased, fresh = {result: operand for operand, result in aliases.items()}, itertools.count(len(args))
    results = [aliased[i] if i in aliased else next(fresh) for i in range(len(ctx.avals_out))]
    dump = mosaic_dump.dump(*compiler.absent_gpus("h100", 1), ctx, params)
    return emit(ctx, args, _launch(dump, (*range(len(args)), *results)), aliases=aliases)


@functools.cache
def _launch(dump: str, buffers: tuple[int, ...]) -> Launch:
    kernel = compiler.Compiled.read(dump)
    host = dump[dump.index("; ModuleID") :]
    return trace_launch(host, Program(kernel.ptx), kernel.registers, buffers)
