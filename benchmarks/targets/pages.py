"""Puts a section's results between the lines `<!-- bench NAME -->` and `<!-- end -->` of a page."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

from allsum import InputError
from allsum.network.documents import read_text, write_text
from allsum.report.svg import Figure
from allsum.runtime.system import usable_cores

_END = "<!-- end -->"


def publish(folder: Path, name: str, parts: Sequence[str | Figure]) -> Path:
    """Rewrite the section in the page that marks it, or add it to performance.md. Return that."""
    start = f"<!-- bench {name} -->"
    marked = (page for page in sorted(folder.glob("*.md")) if start in read_text(page))
    page = next(marked, folder / "performance.md")
    text = read_text(page) if page.exists() else "# Performance\n"
    if start not in text:
        text += f"\n## {name}\n\n{start}\n{_END}\n"
    before, _, rest = text.partition(start)
    old, ended, after = rest.partition(_END)
    if not ended or "<!-- bench " in old:
        raise InputError(f"{page}: {start} has no {_END} of its own")
    blocks = ["\n".join(part for part in parts if isinstance(part, str))]
    for figure in (part for part in parts if isinstance(part, Figure)):
        figure.save(folder / f"performance-{name}.svg")
        blocks.append(f"![{figure.root.get('aria-label')}](performance-{name}.svg)")
    blocks.append(f"From `python benchmarks/run.py {name}`, on {_machine()}.")
    write_text(page, before + "\n\n".join([start, *blocks, _END]) + after)
    return page


def _machine() -> str:
    processors = Path("/proc/cpuinfo")
    model = processors.exists() and re.search(r"model name\s*: (.+)", processors.read_text())
    return f"{len(usable_cores())} cores ({model[1] if model else platform.machine()})"
