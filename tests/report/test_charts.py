import math
from xml.etree.ElementTree import fromstring

import pytest

from allsum.report.charts import Axis, Series, line_plot
from allsum.report.svg import panels
from benchmarks.charts import heat_map


def found(figure, tag):
    return fromstring(figure.svg()).findall(f".//{{*}}{tag}")


def test_points_lie_at_their_ticks():
    series = [Series("a", [(1, 0), (10, 2), (100, 4), (0, 1), (5, math.inf)])]
    figure = line_plot(series, Axis(log=10), Axis())
    ticks = {text.text: text.get("x") for text in found(figure, "text")}
    markers = found(figure, "circle")
    assert [marker.get("cx") for marker in markers[1:]] == [ticks["10"], ticks["100"]]
    low, middle, high = (float(marker.get("cy")) for marker in markers)
    assert low > high
    assert middle == pytest.approx((low + high) / 2)


@pytest.mark.parametrize("points", [[], [(3, 3)], [(0, 0), (1, 0)], [(1e-300, 1e300), (1, 1)]])
@pytest.mark.parametrize("log", [None, 2])
def test_few_points_still_plot(points, log):
    assert "nan" not in line_plot([Series("a", points)], Axis(log=log), Axis(log=log)).svg()


def test_a_heat_map_darkens_and_keeps_its_text():
    name = '</svg><script>&"'
    figure = panels([heat_map([[1, 10, 100, None]], [name], list("abcd"), log=True)] * 3)
    fills = [rect.get("fill") for rect in found(figure, "rect") if rect.get("x")]
    lightness = [sum(bytes.fromhex(fill[1:])) for fill in fills[:3]]
    assert len(fills) == 12
    assert lightness[0] > lightness[1] > lightness[2]
    assert name in [text.text for text in found(figure, "text")]
