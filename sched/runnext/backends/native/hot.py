"""Having the JIT compile a hot kernel's runs of nodes, and swapping them in."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from math import inf

from runnext.backends import jit
from runnext.backends.native.emitter import CompiledRun, Item, emit
from runnext.backends.native.extension import kernels
from runnext.backends.native.stage_plan import StagePlan
from runnext.graph.ir import Map, Node, Operand, Reduce, Shift, View

HOT_NANOSECONDS = 4e6  # of work in all, which is about what compiling takes
FIRST_NANOSECONDS = 60e6  # likewise for the first in a process, which has to load LLVM


class Promotion:
    """Decides when one kernel has done enough work to be worth compiling."""

    def __init__(self, plan: StagePlan, stage: "kernels.Stage", nanoseconds: float) -> None:
        self._stage = stage
        self._nanoseconds = nanoseconds
        self._unclaimed = [plan]  # whoever pops it makes the requests

    def review(self, runs: int) -> float:
        """Have it compiled if it is hot. Returns the number of runs at which to ask again."""
        spent = runs * self._nanoseconds
        if spent >= HOT_NANOSECONDS and (spent >= FIRST_NANOSECONDS or jit.is_loaded()):
            self.request(shortest=2)  # for one node, NumPy's loop is as good
        if not self._unclaimed or not self._nanoseconds:
            return inf
        if spent < HOT_NANOSECONDS:
            return HOT_NANOSECONDS / self._nanoseconds
        return min(runs * 1.125, FIRST_NANOSECONDS / self._nanoseconds)  # another may load LLVM

    def request(self, shortest: int = 1) -> None:
        """Asks for the runs of at least so many nodes, hot or not. `jit.wait` waits for them."""
        try:
            plan = self._unclaimed.pop()
        except IndexError:
            return
        if not jit.is_available():
            return
        items: list[Item] = []
        runs: dict[int, tuple[list[Map], CompiledRun]] = {}  # by their places among those
        for number, nodes, run in _grouped(plan, shortest):
            if run:
                runs[len(items)] = [x for x in nodes if isinstance(x, Map)], run
            items.append((number, run or nodes[0]))
        owners: dict[int, object] = {}

        def done(place: int, address: int, owner: object) -> None:
            """If two threads both find that all have come, both swap in the same code."""
            items[place] = items[place][0], runs[place][1]._replace(address=address)
            owners[place] = owner
            if len(owners) == len(runs):
                kernels.swap_in(self._stage, kernels.make_code(emit(plan, items)[0], owners))

        for place, (maps, run) in runs.items():
            jit.request(maps, run.inputs, run.uniform, run.outputs, partial(done, place))


def _grouped(
    plan: StagePlan, shortest: int
) -> Iterator[tuple[int, list[Node], CompiledRun | None]]:
    """Each compilable run of nodes, and each other node by itself, with its first node's number."""
    numbered = _reordered(plan.kernel.nodes)
    last_use = _last_uses(plan, [node for _, node in numbered])

    def is_compilable(place: int) -> bool:
        node = numbered[place][1]
        return isinstance(node, Map) and jit.can_compile(node)

    for can_compile, group in groupby(range(len(numbered)), is_compilable):
        places = [*group]
        nodes = [numbered[place][1] for place in places]
        if can_compile and len(places) >= shortest:
            inputs: dict[Operand, bool] = {}
            own: set[View] = set()
            for node in nodes:
                for x in node.inputs:
                    if x not in own:
                        inputs[x] = plan.is_uniform(x)
                own.add(node.output)
            outputs = [numbered[x][1].output for x in places if last_use[x] > places[-1]]
            run = CompiledRun(tuple(inputs), tuple(inputs.values()), tuple(outputs))
            yield numbered[places[0]][0], nodes, run
        else:
            yield from ((numbered[place][0], [numbered[place][1]], None) for place in places)


def _reordered(nodes: Sequence[Node]) -> list[tuple[int, Node]]:
    """Shifts first and the reduction last, where that changes nothing, so as not to split runs."""
    touched: set[Operand] = set()
    ranks = []
    for number, node in enumerate(nodes):
        rank = 1
        if isinstance(node, Shift):
            fills = [x for x in node.inputs[1:] if isinstance(x, View)]
            rank = 0 if touched.isdisjoint((node.output, *fills)) else 1
        elif isinstance(node, Reduce):
            rank = 1 if any(x.output == node.inputs[0] for x in nodes[number:]) else 2
        ranks.append(rank)
        touched.update(node.inputs, [node.output])
    return sorted(enumerate(nodes), key=lambda x: ranks[x[0]])


def _last_uses(plan: StagePlan, nodes: Sequence[Node]) -> list[int]:
    """For each node, the last to read its value: itself if none does, and the end for a store."""
    pending: dict[Operand, int] = dict.fromkeys(plan.stores, len(nodes))
    uses = []
    for place in reversed(range(len(nodes))):
        uses.append(pending.pop(nodes[place].output, place))
        for x in nodes[place].inputs:
            pending.setdefault(x, place)
    return uses[::-1]
