"""Tree packings as certified plans: the fastest, and simpler ones that give up some rate."""

import math
from dataclasses import dataclass, replace

from allsum.network import Network
from allsum.network.graph import Graph
from allsum.planning import classical
from allsum.planning.limits import can_pack, check_packable, check_plannable
from allsum.planning.packing import expansion
from allsum.planning.packing.column_generation import Search
from allsum.planning.packing.cuts import sparsest_cut, tightest_cut
from allsum.planning.packing.dual_bound import CLOSE, Ceiling
from allsum.planning.packing.least_squares import finish
from allsum.planning.packing.local_search import Balancing
from allsum.planning.packing.problems import PathProblem, TreeProblem
from allsum.planning.packing.solution import Packing
from allsum.planning.progress import Watch
from allsum.plans import Certificate, Plan
from allsum.plans.collectives import Collective, find_collective

# Each rung's gap to the top is this many times that of the rung above, and at least the least.
RUNG_SPACING = 1.6
LEAST_RUNG_GAP = 0.01
FEWER_TREES = 2.5  # A rung with this many times fewer trees is kept however near its rate is.
# With no more than this to gain, building the classical plans is not worth its time.
TRIFLING_GAP = 1e-4


@dataclass(frozen=True, slots=True)
class Task:
    """A collective on a network. `root` is a rank, if the collective has one."""

    network: Network
    graph: Graph
    collective: Collective
    root: int | None

    @classmethod
    def of(cls, network: Network, collective: str, root: int | str) -> "Task":
        """Check the arguments, and the network's size."""
        kind = find_collective(collective)
        rank = network.rank_of(root)
        graph = Graph.of(network)
        check_plannable(graph)
        return cls(network, graph, kind, rank if kind.rooted else None)

    def empty_plan(self, rate: float) -> Plan:
        """Return a plan with no trees yet."""
        return Plan(self.collective.name, self.network, self.root, rate, ())


def packings(
    network: Network, collective: str, root: int = 0, watch: Watch | None = None
) -> list[Plan]:
    """Return a few certified packings: the fastest first, then ever fewer and shallower trees."""
    return pack(Task.of(network, collective, root), watch or Watch(), simpler=True)


def pack(task: Task, watch: Watch, simpler: bool = False) -> list[Plan]:
    """Return the fastest packing, followed on request by the simpler ones."""
    check_packable(task.graph, task.collective)
    if task.graph.host_count == 1:
        return [expansion.within_machine(task.empty_plan(math.inf))]
    solver = _Solver(task, watch)
    best = solver.search.simplify(solver.best_rate())
    rungs = [best, *(solver.below(best) if simpler else ())]
    certified, unit = solver.certify(task.empty_plan(best.rate * solver.unit)), solver.unit
    rates = [certified.rate, *(rung.rate * unit for rung in rungs[1:])]
    plans = [
        expansion.lift(replace(certified, rate=rate), solver.problem, rung, unit)
        for rate, rung in zip(rates, rungs, strict=True)
    ]
    if faster := solver.faster_classical(best):
        return [solver.certify(faster), *(plans if simpler else ())]
    return plans


def certify(task: Task, plan: Plan, watch: Watch) -> Plan:
    """Give any plan the best certificate that can be found."""
    if task.graph.host_count == 1:
        return plan
    solver = _Solver(task, watch)
    if not solver.ceiling.exact and can_pack(task.graph, task.collective):
        solver.best_rate()
    return solver.certify(plan)


def rate_alone(task: Task, watch: Watch) -> Plan:
    """Return the fastest packing's rate and certificate, in a plan with no trees."""
    check_packable(task.graph, task.collective)
    if task.graph.host_count == 1:
        return task.empty_plan(math.inf)
    solver = _Solver(task, watch)
    best = solver.best_rate()
    faster = solver.faster_classical(best)
    return solver.certify(task.empty_plan(faster.rate if faster else best.rate * solver.unit))


class _Solver:
    """The searches for one task with several hosts, and what they share."""

    def __init__(self, task: Task, watch: Watch) -> None:
        graph, collective, root = task.graph, task.collective, task.root
        self._task, self._watch = task, watch
        self._cut = tightest_cut(graph, collective, root)
        self.problem = (PathProblem if collective.personal else TreeProblem)(
            graph, collective, root
        )
        self.ceiling = Ceiling(self.problem, self._cut)
        self.unit = self.ceiling.unit
        self.ceiling.tighten(lambda: watch.report(0.0, 0.0, self.ceiling.bound * self.unit))
        self.search = Search(self.ceiling, watch)
        self._balancing = None
        if isinstance(self.problem, TreeProblem):
            self._balancing = Balancing(self.problem, self.ceiling, watch)

    def best_rate(self) -> Packing:
        """Return the fastest packing that the searches find."""
        if self._balancing is None:
            return self.search.polish(self.search.spread_paths())
        assert isinstance(self.problem, TreeProblem)
        polished = self.search.polish(self._balancing.run())
        return finish(self.problem, self.ceiling, self._watch, polished)

    def faster_classical(self, best: Packing) -> Plan | None:
        """Return the fastest classical plan, itself a packing of trees, if it beats `best`.

        None is built if the search was ended early.
        """
        task, rate, fastest = self._task, best.rate, None
        for name, build in classical.BUILDERS.items():
            if self.ceiling.gap(rate) <= TRIFLING_GAP or self._watch.stopped:
                break
            if classical.supports(name, task.collective):
                rival = build(task.network, task.graph, task.collective, task.root, None)
                if rival.rate / self.unit * CLOSE > rate:
                    rate, fastest = rival.rate / self.unit, replace(rival, algorithm="trees")
        return fastest

    def below(self, best: Packing) -> list[Packing]:
        """Return packings met on the way that are simpler than `best`, and well apart."""
        if self._balancing is None:
            shortest = self.search.shortest_paths()
            simpler = len(shortest.columns) < len(best.columns) or shortest.depth < best.depth
            return [shortest] if simpler else []
        rungs, least_gap, most_trees = [best], 0.0, 0.0
        for state in self._balancing.rungs[::-1]:
            gap = max(1 - state.rate / best.rate, 0.0)
            apart = gap >= least_gap or state.rate * RUNG_SPACING <= rungs[-1].rate
            if apart or len(state) <= most_trees or state is self._balancing.rungs[0]:
                rung, above = self._balancing.packing(state), rungs[-1]
                if len(rung.columns) < len(above.columns) or rung.depth < above.depth:
                    rungs.append(rung)
                    least_gap = max(gap * RUNG_SPACING, LEAST_RUNG_GAP)
                    most_trees = len(state) / FEWER_TREES
        return rungs[1:]

    def certify(self, plan: Plan) -> Plan:
        """Attach the best certificate so far."""
        task, cut, prices = self._task, self._cut, self.ceiling.prices
        if task.collective.personal and task.root is None:
            cut = sparsest_cut(task.graph, prices, [cut])
        priced = zip(task.network.arcs, prices.tolist(), strict=True)
        certificate = Certificate(
            prices={arc: price for arc, price in priced if price > 0},
            cut=tuple(sorted(task.graph.nodes[vertex] for vertex in cut)),
        )
        plan = replace(plan, certificate=certificate)
        # Rounding must not leave the rate a hair over its own bound.
        at_bound = math.isclose(plan.rate, plan.tree_bound, rel_tol=1e-12)
        return replace(plan, rate=plan.tree_bound) if at_bound else plan
