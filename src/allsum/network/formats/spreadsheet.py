"""Tables as spreadsheets save them, with any separator and either decimal mark."""

import csv
import io
import itertools
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from allsum.errors import InputError

SEPARATORS = ("\t", ";", "|", ",", " ")

_MAX_CELLS = 4_000_000
_NUMBER = re.compile(r"(?:[0-9.,]|(?<=[0-9])[ '\u2019](?=[0-9]{3}(?![0-9])))*+")
_GROUPED = {mark: re.compile(rf"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+") for mark in ".,"}


class Row(NamedTuple):
    """A row's cells, stripped, and the line on which it ends."""

    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Return a cell, or nothing if there is no such column or the row ends before it."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def rows(text: str, separator: str) -> Iterator[Row]:
    """Yield the rows that hold anything, without the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    count = 0
    try:
        for written in reader:
            if (count := count + len(written)) > _MAX_CELLS:
                raise InputError(f"the table is over the limit of {_MAX_CELLS:,} cells")
            cells = [" ".join(cell.split()) for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if any(cell.strip("-:=+") for cell in cells):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"not valid CSV at line {reader.line_num}: {error}") from None


def without_empty_columns(table: list[Row]) -> list[Row]:
    """Drop the columns that have neither a heading nor a cell."""
    used = sorted({column for row in table for column, cell in enumerate(row.cells) if cell})
    return [
        Row(row.line, [row.cells[column] for column in used[: bisect_left(used, len(row.cells))]])
        for row in table
    ]


def decimal_mark(cells: Iterable[str], separator: str) -> str:
    """Return the decimal mark that these numbers use, or nothing if they leave it open."""
    numbers = {_split(cell)[0] for cell in set(cells)}
    proven = set()
    for number, (mark, other) in itertools.product(numbers, ((".", ","), (",", "."))):
        if number.count(mark) > 1:
            proven.add(other)
        elif number.rfind(mark) > number.rfind(other) and not _GROUPED[mark].fullmatch(number):
            proven.add(mark)
    if len(proven) == 1:
        return proven.pop()
    # Semicolons suggest decimal commas, unless a number such as 950 appears beside 1,250.
    doubt = proven or any("." in n or (n.isdecimal() and len(n) == 3) for n in numbers)
    return "," if separator == ";" and not doubt else ""


def plain_number(cell: str, mark: str) -> str:
    """Rewrite a cell's number with a decimal point and no grouping, if its mark is known."""
    number, rest = _split(cell)
    if not mark or not number or (mark == "." and "," not in number):
        return number + rest
    other = "." if mark == "," else ","
    whole, point, fraction = number.partition(mark)
    if _GROUPED[other].fullmatch(whole):
        whole = whole.replace(other, "")
    return whole + ("." if point else "") + fraction + rest


def _split(cell: str) -> tuple[str, str]:
    """Return the number that starts a cell, without spaces or apostrophes, and the rest."""
    if not cell.strip("0123456789.,"):
        return cell, ""
    end = next(_NUMBER.finditer(cell)).end()
    return re.sub("[^0-9.,]", "", cell[:end]), cell[end:]
