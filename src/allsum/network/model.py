"""The `Network` value."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Link:
    """One cable. Its ends are node numbers; `bandwidth` is bytes per second, each way if duplex."""

    source: int
    target: int
    bandwidth: float
    latency: float = 0.0
    duplex: bool = True


@dataclass(frozen=True, slots=True)
class Machine:
    """Ranks that share memory, and every link that ends at the machine or at one of them."""

    name: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Network:
    """Ranks and what joins them. Nodes are numbered ranks first, then switches, then machines."""

    ranks: tuple[str, ...]
    links: tuple[Link, ...]
    switches: tuple[str, ...] = ()
    machines: tuple[Machine, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every node's name, by node number."""
        return self.ranks + self.switches + tuple(machine.name for machine in self.machines)

    @property
    def hosts(self) -> tuple[int, ...]:
        """For each node, the node that stands for it on the wire: its machine, else itself."""
        hosts = list(range(len(self.names)))
        first = len(self.ranks) + len(self.switches)
        for node, machine in enumerate(self.machines, first):
            for rank in machine.ranks:
                hosts[rank] = node
        return tuple(hosts)
