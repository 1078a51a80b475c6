"""Time and rate against size, for simulations and measurements alike."""

from collections.abc import Sequence
from dataclasses import replace

from allsum.network import format_bandwidth, format_duration, format_size
from allsum.report.charts import Axis, Series, line_plot
from allsum.report.svg import Figure

_SIZE = Axis("buffer size", log=2, write=format_size)


def size_plots(times: Sequence[Series]) -> tuple[Figure, Figure]:
    """Plot (bytes, seconds) as they are, and as rates, which show how near a bound they come."""
    rates = [
        replace(one, points=[(size, 8 * size / time) for size, time in one.points if time > 0])
        for one in times
    ]
    rate = Axis("size over time", write=lambda bits: format_bandwidth(bits / 8), from_zero=True)
    return (
        line_plot(
            times, _SIZE, Axis("time", log=10, write=format_duration), "Time", 400, legend=False
        ),
        line_plot(rates, _SIZE, rate, "Rate", 400),
    )
