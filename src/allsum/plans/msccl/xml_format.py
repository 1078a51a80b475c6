"""A program as XML. The runtimes' own parser takes only a narrow form of it."""

import re
from collections.abc import Collection, Iterator, Mapping
from xml.parsers import expat

from allsum.errors import InputError
from allsum.network.documents import show
from allsum.plans.msccl.algo import KINDS, SPELLINGS, Address, Algo, Gpu, Step, ThreadBlock

PROTOCOLS = ("Simple", "LL", "LL128")

_NESTING = ("algo", "gpu", "tb", "step")
_FOREIGN_FORMS = (
    (r"\A\ufeff", "a byte-order mark"),
    (r"<\?", "a <?xml ...?> line"),
    (r"\t", "a tab"),
    (r"= *'", "single quotes"),
    (r'"(?:  |[\r\n])\s*\w+=', "anything but one space between attributes"),
    (r' ="|= "', "a space beside ="),
)


def write_xml(program: Algo) -> str:
    """Return the program's file. Its name must need no escaping, which the runtimes lack."""
    lines = [
        f'<algo name="{program.name}" proto="{program.protocol}" nchannels="{program.channels}" '
        f'nchunksperloop="{program.chunks}" ngpus="{len(program.gpus)}" coll="{program.spelling}" '
        f'inplace="{program.in_place:d}" outofplace="{program.out_of_place:d}" '
        f'minBytes="{program.min_bytes}" maxBytes="{program.max_bytes}">'
    ]
    for rank, gpu in enumerate(program.gpus):
        sizes = " ".join(f'{buffer}_chunks="{gpu.sizes[buffer]}"' for buffer in "ios")
        lines.append(f'  <gpu id="{rank}" {sizes}>')
        for index, block in enumerate(gpu.blocks):
            peers = f'send="{block.send}" recv="{block.recv}"'
            lines.append(f'    <tb id="{index}" {peers} chan="{block.channel}">')
            lines += [_step_line(number, step) for number, step in enumerate(block.steps)]
            lines.append("    </tb>")
        lines.append("  </gpu>")
    return "\n".join([*lines, "</algo>\n"])


def read_xml(text: str) -> Algo:
    """Return the program in `text`, or raise `InputError` with the line at fault."""
    if not text.strip():
        raise InputError("the file is empty")
    reader, parser = _Reader(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = reader.enter, reader.leave
    parser.StartDoctypeDeclHandler = _refuse_doctype
    try:
        parser.Parse(text, True)
    except InputError as error:
        raise InputError(f"line {parser.CurrentLineNumber}: {error}") from None
    except expat.ExpatError as error:
        raise InputError(f"not valid XML: {error}") from None
    return reader.program


def foreign_forms(text: str) -> Iterator[str]:
    """Yield what is good XML in `text`, but more than the runtimes can read."""
    text = re.sub(r"<!--.*?-->", lambda match: "\n" * match[0].count("\n"), text, flags=re.DOTALL)
    for pattern, form in _FOREIGN_FORMS:
        if match := re.search(pattern, text):
            line = text.count("\n", 0, match.start()) + 1
            yield f"line {line}: the runtimes cannot read {form}"


def _step_line(number: int, step: Step) -> str:
    block, awaited = step.after or (-1, -1)
    return (
        f'      <step s="{number}" type="{step.kind}" srcbuf="{step.source[0]}" '
        f'srcoff="{step.source[1]}" dstbuf="{step.target[0]}" dstoff="{step.target[1]}" '
        f'cnt="{step.count}" depid="{block}" deps="{awaited}" hasdep="{step.signals:d}"/>'
    )


def _refuse_doctype(*_: object) -> None:
    raise InputError("MSCCL XML has no DOCTYPE or entities")


class _Attributes:
    def __init__(self, tag: str, values: Mapping[str, str]) -> None:
        self._tag, self._values = tag, values

    def text(self, name: str, choices: Collection[str] = ()) -> str:
        value = self._values.get(name)
        if value is None:
            raise InputError(f"<{self._tag}> has no {name}")
        if choices and value not in choices:
            raise InputError(f"{name} is {show(value)}, not one of {', '.join(choices)}")
        return value

    def number(self, name: str) -> int:
        value = self.text(name)
        if not (value.removeprefix("-").isdecimal() and value.isascii() and len(value) < 21):
            raise InputError(f"{name} is {show(value)}, not a whole number")
        return int(value)

    def optional(self, name: str) -> int | None:
        return self.number(name) if name in self._values else None

    def flag(self, name: str) -> bool:
        return self.text(name, ("0", "1")) == "1"

    def address(self, side: str) -> Address:
        return self.text(f"{side}buf", ("i", "o", "s")), self.number(f"{side}off")


class _Reader:
    """Builds a program from the parser's events. GPUs and blocks may come in any order."""

    program: Algo

    def __init__(self) -> None:
        self._depth = self._gpu_count = 0
        self._gpus: dict[int, Gpu] = {}
        self._blocks: dict[int, ThreadBlock] = {}
        self._gpu, self._block = Gpu({}, []), ThreadBlock(-1, -1, 0)

    def enter(self, tag: str, values: Mapping[str, str]) -> None:
        if _NESTING[self._depth : self._depth + 1] != (tag,):
            raise InputError(f"the element {show(tag)} has no place here in MSCCL XML")
        given = _Attributes(tag, values)
        (self._algo, self._add_gpu, self._add_block, self._add_step)[self._depth](given)
        self._depth += 1

    def leave(self, tag: str) -> None:
        self._depth -= 1
        if tag == "gpu":
            _require_numbered(self._blocks, len(self._blocks), "tb")
            self._gpu.blocks = [self._blocks.pop(index) for index in sorted(self._blocks)]
        elif tag == "algo":
            if not 0 < self._gpu_count == len(self._gpus):
                raise InputError(f"ngpus is {self._gpu_count}, with {len(self._gpus)} <gpu>")
            _require_numbered(self._gpus, self._gpu_count, "gpu")
            self.program.gpus = [self._gpus[rank] for rank in sorted(self._gpus)]

    def _algo(self, given: _Attributes) -> None:
        self._gpu_count = given.number("ngpus")
        self.program = Algo(
            name=given.text("name"),
            protocol=given.text("proto", PROTOCOLS),
            spelling=given.text("coll", sorted({s for pair in SPELLINGS.values() for s in pair})),
            chunks=given.number("nchunksperloop"),
            channels=given.number("nchannels"),
            in_place=given.flag("inplace"),
            out_of_place=None if given.optional("outofplace") is None else given.flag("outofplace"),
            min_bytes=given.optional("minBytes"),
            max_bytes=given.optional("maxBytes"),
            gpus=[],
        )

    def _add_gpu(self, given: _Attributes) -> None:
        self._gpu = Gpu({buffer: given.number(f"{buffer}_chunks") for buffer in "ios"}, [])
        if self._gpus.setdefault(given.number("id"), self._gpu) is not self._gpu:
            raise InputError(f"a second <gpu> has id {given.number('id')}")

    def _add_block(self, given: _Attributes) -> None:
        self._block = ThreadBlock(given.number("send"), given.number("recv"), given.number("chan"))
        if self._blocks.setdefault(given.number("id"), self._block) is not self._block:
            raise InputError(f"a second <tb> has id {given.number('id')}")

    def _add_step(self, given: _Attributes) -> None:
        steps = self._block.steps
        if given.number("s") != len(steps):
            raise InputError(f"step {given.number('s')} stands where step {len(steps)} is due")
        after = given.number("depid"), given.number("deps")
        kind, count = given.text("type", KINDS), given.number("cnt")
        addresses = given.address("src"), given.address("dst")
        steps.append(Step(kind, *addresses, count, after if after[0] >= 0 else None))
        steps[-1].signals = given.flag("hasdep")


def _require_numbered(ids: Collection[int], count: int, tag: str) -> None:
    for index in range(count):
        if index not in ids:
            raise InputError(f"no <{tag}> has id {index}; ids run from 0 without gaps")
