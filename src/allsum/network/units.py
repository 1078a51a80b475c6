"""Sizes, bandwidths and durations as people write them. The code uses bytes and seconds."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal

from allsum.errors import InputError

# Wide enough for any real link, and narrow enough that sums and ratios stay finite.
MIN_BANDWIDTH = 1e-6
MAX_BANDWIDTH = 1e24

_QUANTITY = re.compile(
    r"(?P<number>[-+]?[.,]?\d(?:[\d.,_' ]*\d)?\.?)(?P<exponent>e[-+]?\d{1,3})?\s*(?P<unit>\D*)",
    re.IGNORECASE | re.ASCII,
)
_PLAIN_QUANTITY = re.compile(r"([0-9]{1,40}(?:\.[0-9]{1,40})?) ?([A-Za-z/]{0,16})")
_PREFIX = r"(?P<prefix>kilo|mega|giga|tera|peta|kibi|mebi|gibi|tebi|[kmgtp]i?)?"
_BANDWIDTH_UNIT = re.compile(
    _PREFIX + r"(?P<word>bits?|bytes?|b)(?P<per>ps|(?:/|per)s(?:ec(?:ond)?)?)?", re.IGNORECASE
)
_SIZE_UNIT = re.compile(_PREFIX + r"(?P<word>bytes?|b)?", re.IGNORECASE)
_SECONDS_EXPONENT = {"": 0, "m": -3, "u": -6, "μ": -6, "n": -9}
_SECONDS_EXPONENT |= {"milli": -3, "micro": -6, "nano": -9}
_DURATION_UNIT = re.compile(f"({'|'.join(_SECONDS_EXPONENT)})s(?:ec(?:ond)?s?)?")

_Scale = Sequence[tuple[float, str]]
_BIT_RATES = [(1000.0**i / 8, f"{p}bit/s") for i, p in enumerate(["", "k", "M", "G", "T", "P"])]
_SIZES = [(1024.0**i, f"{p}B") for i, p in enumerate(["", "Ki", "Mi", "Gi", "Ti", "Pi"])]
_DURATIONS = [(1e-9, "ns"), (1e-6, "us"), (1e-3, "ms"), (1.0, "s")]


def parse_bandwidth(text: str) -> float:
    """Return the bytes per second in `text`, such as "25 Gbit/s", "10Gbps" or "100 MB/s"."""
    number, unit = _split(text, "bandwidth", "25 Gbit/s")
    if number <= 0:
        raise InputError(f"the bandwidth {text!r} must be above zero")
    if not unit:
        raise InputError(
            f"the bandwidth {text!r} has no unit; write '{number} Gbit/s' or '{number} MB/s', say"
        )
    match = _BANDWIDTH_UNIT.fullmatch(unit)
    if not match or (len(match["word"]) == 1 and not match["per"]):
        raise InputError(
            f"the bandwidth {text!r} has an unknown unit; use one like Mbit/s, Gbit/s or MB/s"
        )
    word = match["word"]
    # Text in a single case has lost the difference between b and B. "gbps" is bits by custom.
    if len(word) == 1 and (unit.isupper() or (unit.islower() and match["per"] != "ps")):
        raise InputError(
            f"the bandwidth {text!r} could be in bits or bytes; use a unit like Gbit/s or GB/s"
        )
    bits = word == "b" or word.lower().startswith("bit")
    value = float(number * _multiplier(match["prefix"]) / (8 if bits else 1))
    if not MIN_BANDWIDTH <= value <= MAX_BANDWIDTH:
        raise InputError(
            f"the bandwidth {text!r} is not between {MIN_BANDWIDTH:g} and {MAX_BANDWIDTH:g} B/s"
        )
    return value


def unit_of(text: str) -> str:
    """Return the unit of a bandwidth as it is written: "Gbit/s" for "25 Gbit/s"."""
    return _split(text, "bandwidth", "25 Gbit/s")[1]


def parse_size(text: str | int) -> int:
    """Return the bytes in `text`. "64MiB" and "64M" count in 1024s, "64MB" in 1000s."""
    number, unit = _split(text, "size", "64MiB")
    match = _SIZE_UNIT.fullmatch(unit)
    if not match:
        raise InputError(f"the size {text!r} has an unknown unit; use one like B, KiB, MiB or GB")
    value = number * _multiplier(match["prefix"], binary=not match["word"])
    if not 0 <= value < 2**63:
        raise InputError(f"the size {text!r} must be at least zero and under 8192 PiB")
    if value != int(value) and not match["prefix"]:
        raise InputError(f"the size {text!r} is not a whole number of bytes")
    return round(value)


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as "20 us" or "1.5ms". Only zero needs no unit."""
    number, unit = _split(text, "time", "20 us")
    if number == 0 and not unit:
        return 0.0
    match = _DURATION_UNIT.fullmatch(unit.lower())
    if not match:
        raise InputError(f"the time {text!r} needs one of the units ns, us, ms or s")
    value = float(number.scaleb(_SECONDS_EXPONENT[match[1]]))
    if not 0 <= value < math.inf:
        raise InputError(f"the time {text!r} must be finite and not negative")
    return value


def format_bandwidth(bytes_per_s: float) -> str:
    """Write a bandwidth for people, in bits: "171.429 Mbit/s"."""
    return "unbounded" if math.isinf(bytes_per_s) else _format(bytes_per_s, _BIT_RATES, 6)


def format_size(size_bytes: float) -> str:
    """Write a size for people: "64 MiB"."""
    return _format(size_bytes, _SIZES, 4)


def format_duration(seconds: float) -> str:
    """Write a time for people: "1.25 ms"."""
    return _format(seconds, _DURATIONS, 4) if seconds else "0 s"


def counted(count: int, noun: str) -> str:
    """Write "1 rank" or "4,096 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def exact_bandwidth(bytes_per_s: float) -> str:
    """Write a bandwidth so that `parse_bandwidth` gives the very same number back."""
    return _exact(bytes_per_s, format_bandwidth(bytes_per_s), parse_bandwidth, "B/s")


def exact_duration(seconds: float) -> str:
    """Write a time so that `parse_duration` gives the very same number back."""
    return _exact(seconds, format_duration(seconds), parse_duration, "s")


def _exact(value: float, short: str, parse: Callable[[str], float], base_unit: str) -> str:
    return short if parse(short) == value else f"{float(value)!r} {base_unit}"


def _format(value: float, scale: _Scale, digits: int) -> str:
    fitting = [step for step in scale if step[0] <= value * (1 + 1e-9)]
    factor, unit = fitting[-1] if fitting else scale[0]
    return f"{value / factor:.{digits}g} {unit}"


def _multiplier(prefix: str | None, binary: bool = False) -> int:
    if not prefix:
        return 1
    prefix = prefix.lower()
    base = 1024 if binary or prefix.endswith("i") else 1000
    return int(base ** ("kmgtp".index(prefix[0]) + 1))


def _split(text: object, what: str, example: str) -> tuple[Decimal, str]:
    """Return the number in `text` and its unit without spaces."""
    if isinstance(text, str) and (match := _PLAIN_QUANTITY.fullmatch(text)):
        return Decimal(match[1]), match[2]  # The common case, kept fast for large tables.
    match = None
    if isinstance(text, str | int | float) and len(str(text)) < 100:
        plain = unicodedata.normalize("NFKC", str(text)).replace("\N{MINUS SIGN}", "-")
        match = _QUANTITY.fullmatch(plain.strip())
    if not match:
        raise InputError(
            f"the {what} {reprlib.repr(text)} is not a number with a unit, like {example!r}"
        )
    number = match["number"]
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", number):
        raise InputError(
            f"the comma in the {what} {text!r} is ambiguous; "
            f"write {number.replace(',', '')} or {number.replace(',', '.')}"
        )
    if grouped := re.fullmatch(r"[-+]?[1-9]\d{0,2}([,_' ])\d{3}(\1\d{3})*(\.\d*)?", number):
        number = number.replace(grouped[1], "")
    if not re.fullmatch(r"[-+]?\d*[.,]?\d*", number):
        raise InputError(f"cannot read the number in the {what} {text!r}; write it like 1250.5")
    value = Decimal(number.replace(",", ".") + (match["exponent"] or ""))
    return value, "".join(match["unit"].split())
