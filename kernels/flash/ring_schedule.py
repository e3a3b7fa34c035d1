"""Which blocks of the score matrix each device of a ring computes at each step. It is planned in NumPy.

At the step with shift s, device d holds the keys of device d - s. All devices run one program, so a step has
the same shapes of blocks on each, and only their positions differ. Steps and blocks that no device needs are
left out.

Under a causal mask the last device would have nearly twice the mean work. In the *zigzag* layout each device
trades its second half of the tokens for that of its mirror image, n - 1 - d, and so holds an early and a late
half. Of the four pairs of halves, two are then wholly visible at each step, and two are hidden. An odd
number of tokens is padded with one more, which is masked.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from pallas_spec.kernels.flash.masks import Block

type Reach = tuple[int, int]  # The least and the greatest `key - query` that is seen.

UNLIMITED: Reach = (-(2**31), 2**31)
ALIGNMENT = 64  # Blocks are trimmed in whole warpgroups' rows.
ZIGZAG_GAIN = 1.05  # Trading halves takes bytes, so it must shorten the schedule by this much.


class Shape(NamedTuple):
    """What a block has in common on all devices. `diagonals` is its own reach, where that is the same too."""

    height: int
    width: int
    diagonals: Reach | None

    @property
    def all_in_reach(self) -> bool:
        return self.diagonals == (1 - self.height, self.width - 1)


class Corner(NamedTuple):
    """A block's first query and key: among those that the device holds, and in the whole sequence.

    The ends are those of their owners' tokens in the whole sequence. Any padding lies past them.
    """

    row: Any
    column: Any
    query: Any
    key: Any
    query_end: Any
    key_end: Any

    def block(self, shape: Shape) -> Block:
        return Block(self.row, shape.height, self.column, shape.width)


class Step(NamedTuple):
    """What the devices do with the keys of the device `shift` places before them.

    Attributes:
      keys: The part of each device's keys that travels. A corner's column counts from its start.
      blocks: Each field of a corner has a value for each device.
      receivers: The devices that see any of these keys.
    """

    shift: int
    keys: range
    blocks: tuple[tuple[Shape, Corner], ...]
    receivers: tuple[int, ...]


class Schedule(NamedTuple):
    zigzag: bool
    steps: tuple[Step, ...]


def plan(devices: int, queries: int, keys: int, reach: Reach, expected: Reach) -> Schedule:
    """Plans for so many tokens on each device. No query sees past `reach`, and work goes by `expected`."""
    plain, zigzag = (_Layout(devices, queries, keys, parts) for parts in (1, 2))
    layout = zigzag if zigzag.duration(expected) * ZIGZAG_GAIN < plain.duration(expected) else plain
    steps = tuple(filter(None, (layout.step(shift, reach) for shift in range(devices))))
    # If no query sees any key, a few hidden blocks still give the results their zeros.
    return Schedule(layout.parts == 2, steps) if steps else plan(devices, queries, keys, (0, 0), (0, 0))


class _Layout(NamedTuple):
    """Each device holds `parts` runs of `height` queries, and as many of `width` keys."""

    devices: int
    queries: int
    keys: int
    parts: int

    @property
    def height(self) -> int:
        return -(-self.queries // self.parts)

    @property
    def width(self) -> int:
        return -(-self.keys // self.parts)

    def corners(self, shift: int) -> Corner:
        """Of every pair of parts: [pairs, devices]."""
        device = np.arange(self.devices)
        owners = np.stack([device, device[::-1]])
        rows, columns = np.array([*itertools.product(range(self.parts), repeat=2)]).T
        query, key = owners[rows] * self.queries, np.roll(owners, shift, axis=1)[columns] * self.keys
        row, column = rows[:, None] * self.height, columns[:, None] * self.width
        ends = query + self.queries, key + self.keys
        return Corner(*np.broadcast_arrays(row, column, query + row, key + column, *ends))

    def duration(self, reach: Reach) -> int:
        """The visible scores of the busiest device, summed over the steps, as each waits for the last."""
        triangle = lambda n: np.maximum(n, 0) * (n + 1) // 2
        trapezoid = lambda n: triangle(n + self.height) - triangle(n)
        up_to = lambda diagonal: trapezoid(diagonal) - trapezoid(diagonal - self.width)
        reaches = (_within(self.corners(s), self.height, self.width, reach) for s in range(self.devices))
        return sum(int(np.maximum(up_to(hi) - up_to(lo - 1), 0).sum(axis=0).max()) for lo, hi in reaches)

    def step(self, shift: int, reach: Reach) -> Step | None:
        """A device with fewer live blocks than another computes hidden ones, which its kernels skip."""
        corners = self.corners(shift)
        height = np.minimum(self.height, corners.query_end - corners.query)  # Without any padding.
        lo, hi = _within(corners, height, np.minimum(self.width, corners.key_end - corners.key), reach)
        live = lo <= hi
        if not live.any():
            return None
        order = np.lexsort((hi - lo, ~live), axis=0)[: live.sum(axis=0).max()]
        chosen = (np.take_along_axis(x, order, axis=0) for x in (live, *corners))
        blocks = [self._trimmed(Corner(*at), seen, reach) for seen, *at in zip(*chosen)]
        first = min(int(at.column.min()) for _, at in blocks)
        end = max(int(at.column.max()) + shape.width for shape, at in blocks)
        blocks = [(shape, at._replace(column=at.column - first)) for shape, at in blocks]
        return Step(shift, range(first, end), tuple(blocks), tuple(np.flatnonzero(live.any(axis=0)).tolist()))

    def _trimmed(self, at: Corner, live: np.ndarray, reach: Reach) -> tuple[Shape, Corner]:
        """Leaves out the rows and columns of a block that are hidden on all devices."""
        lo, hi = (x[live] for x in _within(at, self.height, self.width, reach))
        rows = _aligned(-hi.max(), self.width - lo.min(), self.height)
        columns = _aligned(lo.min(), self.height + hi.max(), self.width)
        at = Corner(*map(np.add, at, (rows.start, columns.start) * 2 + (0, 0)))
        reaches = set(zip(*(x.tolist() for x in _within(at, len(rows), len(columns), reach))))
        return Shape(len(rows), len(columns), reaches.pop() if len(reaches) == 1 else None), at


def _within(at: Corner, height: Any, width: Any, reach: Reach) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest `column - row` that is seen in a block. If none is, the first is greater."""
    lowest, highest = (side + at.query - at.key for side in reach)
    return np.maximum(lowest, 1 - height), np.minimum(highest, width - 1)


def _aligned(start: int, end: int, size: int) -> range:
    return range(max(start - start % ALIGNMENT, 0), min(end + -end % ALIGNMENT, size))
