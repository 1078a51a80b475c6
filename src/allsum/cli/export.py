"""`allsum export`: a plan as a program for GPUs, or a check of such a program."""

import argparse
import json
from typing import TYPE_CHECKING

from allsum.cli.outputs import check_outputs
from allsum.errors import InputError
from allsum.network.units import counted, format_bandwidth

if TYPE_CHECKING:
    from allsum.plans.msccl import Check, Export

_EXPORT_OPTIONS = ("output", "chunks", "runtime", "protocol", "out_of_place")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand."""
    parser = commands.add_parser(
        "export",
        help="write a plan as MSCCL XML, for GPUs",
        description="Write an all-reduce, all-gather or reduce-scatter plan as MSCCL XML, and "
        "check it with an interpreter. No export has run on GPUs. Current NCCL and RCCL do not "
        "load the file; the output names the releases that do.",
    )
    add = parser.add_argument
    add("plan", metavar="PLAN", help="a file from `allsum plan -o`; with --check, an XML file")
    add("--format", default="msccl", type=str.lower, choices=["msccl"], help="the only one so far")
    add("-o", "--output", metavar="FILE", help="write the XML to this file")
    add("--chunks", type=int, metavar="N", help="cut the buffer into exactly this many chunks")
    add("--runtime", metavar="NAME", help="azure (default), microsoft or rccl (up to ROCm 7.2)")
    add("--protocol", metavar="NAME", help="Simple (default), LL or LL128")
    add("--out-of-place", action="store_true", default=None, help="match no call that is in place")
    add("--check", action="store_true", help="only check an XML file, wherever it came from")
    add("--json", action="store_true", help="print JSON, in bytes per second")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    """Export or check, and report."""
    from allsum.plans import msccl

    given = {name: value for name in _EXPORT_OPTIONS if (value := getattr(args, name)) is not None}
    if args.check:
        if given:
            raise InputError(f"--check takes no --{next(iter(given)).replace('_', '-')}")
        check = msccl.check(args.plan)
        print(json.dumps(check.to_dict(), indent=2) if args.json else _describe_check(check))
        return 0 if check.valid else 1
    if given.pop("output", None) is None:
        raise InputError("give -o FILE for the XML, or --check to check an XML file")
    check_outputs({"-o": args.output}, {"plan": args.plan})
    export = msccl.export(args.plan, in_place=not given.pop("out_of_place", False), **given)
    export.save(args.output)
    print(json.dumps(export.to_dict(), indent=2) if args.json else _describe_export(export))
    return 0


def _describe_export(export: "Export") -> str:
    planned = format_bandwidth(export.plan.rate)
    loss = f"{100 * export.loss:.3g}% of the plan's {planned}" if export.loss else "nothing"
    rows = [("rate", f"{format_bandwidth(export.rate)}; rounding to whole chunks loses {loss}")]
    if export.needs_routes:
        rows.append(("routes", "that rate needs routes through switches, which MSCCL cannot state"))
    return _describe_check(export.check, *rows)


def _describe_check(check: "Check", *more: tuple[str, str]) -> str:
    program = check.program
    steps = counted(program.most_steps, "step")
    rows = [
        *more,
        ("chunks", f"{program.chunks}; MSCCL runs it only if the element count is a multiple"),
        ("blocks", f"up to {program.most_blocks} a GPU, of up to {steps}"),
        ("channels", str(program.channels)),
        *(("loads in", versions) for versions in check.versions.values() or ["no runtime"]),
        *((f"not {name}", "; ".join(found)) for name, found in check.obstacles.items() if found),
        *(("problem", problem) for problem in check.problems),
    ]
    if not check.problems:
        rows.append(("checked", "results, deadlock, races and limits; not run on GPUs"))
    title = f"{program.collective} program for {len(program.gpus)} GPUs"
    width = max(len(label) for label, _ in rows)
    lines = [f"  {label:<{width}}  {text}" for label, text in rows]
    return "\n".join([f"{'valid' if check.valid else 'not a valid'} {title}", *lines])
