"""Runs one launch on NumPy arrays."""

import functools
import math
import random
import time
from collections.abc import Collection, Sequence

import numpy as np

from .driver import Launch
from .faults import Fault, Unsupported
from .machine import Cluster, Options
from .memory import FIRST_TABLE_REGION, PARAMETER_REGION, REGION_BITS, Buffer, buffer_address, region_base
from .ops import decode
from .parse import LANES
from .report import Report

_decoded = functools.cache(decode)


def execute(
    launch: Launch, arrays: Sequence[np.ndarray], written: Collection[int], options: Options
) -> Report:
    """`arrays[i]` lies at `buffer_address(i)`. The `written` ones are changed in place."""
    if math.prod(launch.block) % LANES:
        raise Unsupported("a block with a partial warp")
    start = time.process_time()
    program = launch.program
    code = _decoded(program)
    report = Report(launch, [0] * len(program.instructions))
    parameters = np.zeros(max((p.offset + p.size for p in program.parameters), default=0), np.uint8)
    for parameter, value in zip(program.parameters, launch.arguments):
        parameters[parameter.offset :][: parameter.size] = np.frombuffer(value, np.uint8)
    buffers = [
        Buffer(f"buffer {i} ({x.dtype}{list(x.shape)})", buffer_address(i), x, i in written, report)
        for i, x in enumerate(arrays)
    ]
    constants = [Buffer("the parameters", region_base(PARAMETER_REGION), parameters, False, report)] + [
        Buffer(name, region_base(i), np.frombuffer(table, np.uint8), False, report)
        for i, (name, table) in enumerate(program.tables.items(), FIRST_TABLE_REGION)
    ]
    regions = {buffer.base >> REGION_BITS: buffer for buffer in buffers + constants}
    clusters = range(math.prod(launch.grid) // math.prod(launch.cluster))[options.clusters]
    with np.errstate(all="ignore"):
        for index in random.Random(options.seed).sample(clusters, len(clusters)):
            try:
                Cluster(launch, code, regions, options, report, index).run()
            except Fault as fault:
                raise Fault("\nafter ".join(map(str, (fault, *report.hazards.values())))) from None
    for first, count in report.runs.items():
        for pc in range(first, code.stops[first]):
            report.executed[pc] += count
    report.seconds = time.process_time() - start
    for buffer in buffers:
        buffer.flush()
    return report
