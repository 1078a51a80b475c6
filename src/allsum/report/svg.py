"""Figures as trees of elements. Text is escaped when the tree is written, so it stays text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from allsum.network.documents import FilePath, write_text

INK = "#1c2433"
FAINT = "#626d80"
RULE = "#e3e7ee"
FONT = "system-ui, 'Segoe UI', 'Liberation Sans', Arial, sans-serif"
LETTER_WIDTH = 6.8  # A generous mean, at the usual size of 12.

_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True, eq=False)
class Figure:
    """A picture, which a notebook shows by itself."""

    root: Element
    width: float
    height: float

    @classmethod
    def blank(cls, width: float, height: float, label: str) -> "Figure":
        """Return a white sheet. `label` is for screen readers."""
        root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        box = f"0 0 {width:.0f} {height:.0f}"
        style = {"font_family": FONT, "font_size": 12, "fill": INK, "aria_label": label}
        root.attrib |= _attributes({"viewBox": box, "width": width, "height": height, **style})
        add(root, "rect", width="100%", height="100%", fill="#fff")
        return cls(root, width, height)

    def svg(self) -> str:
        """Return the text of an SVG file."""
        return tostring(self.root, encoding="unicode")

    def save(self, path: FilePath) -> None:
        """Write an SVG file, in full or not at all."""
        write_text(path, self.svg() + "\n")

    _repr_svg_ = svg


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """Append an element. `font_size` stands for `font-size`, and None leaves an attribute out."""
    element = SubElement(parent, tag, _attributes(attributes))
    element.text = text and _NOT_XML.sub("\ufffd", text)
    return element


def panels(figures: Sequence[Figure], columns: int = 2) -> Figure:
    """Lay figures out in rows of `columns`."""
    width, height = max(f.width for f in figures), max(f.height for f in figures)
    columns = min(columns, len(figures))
    label = "; ".join(figure.root.attrib["aria-label"] for figure in figures)
    sheet = Figure.blank(width * columns, height * -(-len(figures) // columns), label)
    for index, figure in enumerate(figures):
        row, column = divmod(index, columns)
        cell = add(sheet.root, "g", transform=f"translate({column * width:g} {row * height:g})")
        cell.append(figure.root)
    return sheet


def blend(colours: Sequence[str], share: float) -> str:
    """Return the colour that lies `share` of the way along a scale of `#rrggbb` colours."""
    channels = np.array([list(bytes.fromhex(colour[1:])) for colour in colours]).T
    stops = np.linspace(0, 1, len(colours))
    return "#" + bytes(round(np.interp(share, stops, channel)) for channel in channels).hex()


def _attributes(given: dict[str, object]) -> dict[str, str]:
    return {
        name.rstrip("_").replace("_", "-"): (
            f"{round(value, 2):g}" if isinstance(value, float) else _NOT_XML.sub("", str(value))
        )
        for name, value in given.items()
        if value is not None
    }
