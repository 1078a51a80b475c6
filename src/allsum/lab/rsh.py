"""`python -m allsum.lab.rsh ADDRESS COMMAND...` is ssh between the hosts of an emulated network.

As with ssh, the words of the command are joined and given to a shell. mpirun relies on that.
"""

import os
import sys

from allsum.lab import linux
from allsum.lab.job import HOSTS_VARIABLE


def main(arguments: list[str]) -> int:
    """Replace this process with the command. Return 2 if there is no such host."""
    entries = os.environ.get(HOSTS_VARIABLE, "").split(",")
    hosts = dict(entry.split("=") for entry in entries if entry)
    if len(arguments) < 2 or arguments[0] not in hosts:
        known = ", ".join(hosts) or "none outside `allsum run --emulate`"
        print(f"usage: python -m allsum.lab.rsh ADDRESS COMMAND... ({known})", file=sys.stderr)
        return 2
    address, *words = arguments
    linux.enter_host(os.open(hosts[address], os.O_RDONLY), address)
    os.execv("/bin/sh", ["sh", "-c", " ".join(words)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
