"""The textbook cost of the two all-reduces that have a grid, which picks its sides.

A message of z bytes costs alpha + z * beta. Each server's ports are shared by its ranks, the fabric
never congests, and adding is free.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CostModel:
    """An all-reduce of `size_bytes` on `servers` of `gpus` ranks each. Times are in seconds."""

    servers: int
    gpus: int
    size_bytes: float
    alpha: float
    beta: float  # For each byte, on one port.
    ports: int = 1
    inner_alpha: float = 0.0
    inner_beta: float = 0.0

    @property
    def ranks(self) -> int:
        """The number of GPUs."""
        return self.servers * self.gpus

    @property
    def wire(self) -> float:
        """The time for the whole buffer to leave a server, over all its ports."""
        return self.size_bytes * self.beta / self.ports

    @property
    def inside(self) -> float:
        """The time of a reduce-scatter and an all-gather inside each server."""
        step = self.inner_alpha + self.size_bytes * self.inner_beta / self.gpus
        return 2 * (self.gpus - 1) * step

    def torus(self, rows: int, columns: int) -> float:
        """Rings of all ranks of a row of servers, and rings along the columns."""
        row = columns * self.gpus
        down = 2 * (rows - 1) * (self.alpha + self.wire * self.gpus / self.ranks)
        return 2 * (row - 1) * (self.alpha + self.wire / row) + down

    def hra(self, rows: int, columns: int) -> float:
        """2D-HRA on a grid with no more rows than columns, into which other servers fold."""
        cells = rows * columns
        fixed = self.inside + (2 * (self.alpha + self.wire) if cells < self.servers else 0.0)
        if self.ports > 1 and rows > 1:
            steps, share = 4 * (columns - 1), (columns - 1) * (rows + 1) / cells
        else:
            steps, share = 2 * (rows + columns - 2), (cells - 1) / cells
        return fixed + steps * self.alpha + 2 * self.wire * share

    def torus_grid(self, longest_row: float = math.inf) -> tuple[int, int]:
        """Return the best rows and columns for `torus`. A row has at least two servers.

        Rows of more than `longest_row` ranks are left out, but for one row of all.
        """
        count = self.servers
        widths = [b for b in range(2, count) if count % b == 0 and b * self.gpus <= longest_row]
        return min(((count // b, b) for b in [count, *widths]), key=lambda grid: self.torus(*grid))

    def hra_grid(self) -> tuple[int, int]:
        """Return the best rows and columns for `hra`; of equals, the fullest, then the flattest."""
        count = self.servers
        grids = (
            (a, b)
            for a in range(1, math.isqrt(count) + 1)
            for b in range(max(a, math.ceil(count / 2 / a)), count // a + 1)
        )
        # Rounding keeps the last bits of a sum from deciding between equals.
        return min(grids, key=lambda g: (float(f"{self.hra(*g):.11e}"), -g[0] * g[1], g[0]))
