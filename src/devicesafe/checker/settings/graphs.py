"""Silent faults in the autograd graph: graphs kept across steps, and unregistered parameters."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ...simulator.functions.gradients import grad_fn_of
from ..diagnosis.strays import FIXES
from ..inspection.state import Slot, tensor_slots, tensors_of
from ..inspection.tracing import BUILDING, last_assignment, origin_of
from ..report import Fault
from ..trial import STEPS, Trial

DETACH = "Store a .detach()ed value."


class GraphWatch:
    """Inspects the autograd graph. Call `before` and `after` around each forward pass."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.kept: list[int] = []  # how many graphs the module held before each step

    def before(self) -> None:
        self.held = tensor_slots(self.trial.module)
        self.old = {node: slot for slot in self.held if (node := grad_fn_of(slot.value))}
        self.kept.append(len(self.old))

    def after(self, output: Any) -> Fault | None:
        module = self.trial.module
        stored = [
            slot.value for slot in tensor_slots(module) if grad_fn_of(slot.value) not in self.old
        ]
        registered = {id(parameter) for parameter in module.parameters()}
        for node in _reachable([*tensors_of(output), *stored]):
            if node in self.old:
                return self._old_graph(self.old[node])
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, Tensor) and id(leaf) not in registered:
                slot = next((slot for slot in self.held if slot.value is leaf), None)
                if isinstance(leaf, nn.Parameter) or (slot and origin_of(leaf).call == BUILDING):
                    return self._unregistered(leaf, slot)
        grows = all(before < after for before, after in itertools.pairwise(self.kept))
        if len(self.kept) == len(STEPS) and grows:
            slot = list(self.old.values())[-1]
            problem = "keeps the graph of every step, so memory keeps growing."
            return self.trial.fault_in(slot, "kept_graph", problem, DETACH)
        return None

    def _old_graph(self, slot: Slot) -> Fault:
        if len(self.kept) == 1:
            problem = (
                "was computed from a parameter once, when the module was built. "
                "It is not a parameter itself, so neither training nor .to() updates it."
            )
            return self.trial.fault_in(slot, "unregistered", problem, FIXES["derived"])
        problem = "keeps an earlier step's graph, which this step uses or extends."
        return self.trial.fault_in(slot, "kept_graph", problem, DETACH)

    def _unregistered(self, leaf: Tensor, slot: Slot | None) -> Fault:
        problem = "gets gradients but is not in parameters(), so it is never trained or saved."
        fix = "Make it an nn.Parameter in __init__, held directly or by a module container."
        assignment = last_assignment(slot.layer, slot.key) if slot else None
        place = assignment.place if assignment else (*origin_of(leaf).lines, self.trial.place)[0]
        name = slot.name if slot else None
        subject = f"`{name}`" if slot else "The parameter made here"
        return Fault("unregistered", place, f"{subject} {problem}", fix, name)


def _reachable(tensors: list[Tensor]) -> Iterator[Any]:
    pending, seen = [grad_fn_of(tensor) for tensor in tensors], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
