"""Checks that the ranks call the same collectives, in the same order, on matching tensors."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ...places import Place
from ...watching.report import error
from ...watching.run import Judge, Process, Run, World
from .branching import branch_line
from .collectives import ANY_RANK, Call


@dataclass(eq=False)
class Round:
    """The calls that must match: the n-th call of each rank on one channel."""

    world: World
    needs: set[int]
    calls: dict[int, Call] = field(default_factory=dict)

    @property
    def missing(self) -> set[int]:
        return self.needs - self.calls.keys()


class CallJoinsRound(NamedTuple):
    """The sender has made its call in this round."""

    round: Round


class Unpaired(NamedTuple):
    """A send or recv cannot be matched, because its receiver accepts any source rank."""

    receiver: int


class MatchJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.issued: Counter[tuple] = Counter()
        self.rounds: dict[tuple, Round] = {}
        self.unpaired: set[Process] = set()  # receivers that have taken a message from any rank

    def on_call(self, event: Call, sender: Process) -> None:
        world, is_message = sender.world, event.name in ("send", "recv")
        if is_message and event.ranks[0] == ANY_RANK:
            self._stop_pairing(sender)
        if is_message and world.members.get(event.ranks[1]) in self.unpaired:
            self.run.stream.emit(Unpaired(event.ranks[1]), sender)
            return
        channel = (world, sender.generation, event.channel, event.ranks)
        self.issued[sender, channel] += 1
        key = (*channel, self.issued[sender, channel])
        needs = set(event.ranks) if event.connects else world.members.keys() & event.ranks
        paired = self.rounds.setdefault(key, Round(world, needs))
        paired.calls[sender.rank] = event
        if not paired.missing:
            del self.rounds[key]
            if is_message and len({self.issued[world.members[r], channel] for r in needs}) == 1:
                for rank in needs:  # a script may use a new tag for every message
                    del self.issued[world.members[rank], channel]
        if all(_fits(event, sender.rank, call, rank) for rank, call in paired.calls.items()):
            self.run.stream.emit(CallJoinsRound(paired), sender)
        elif not any(member.failed for member in world.members.values()):
            self._report(dict(sorted(paired.calls.items())))

    def _stop_pairing(self, receiver: Process) -> None:
        """Stops matching messages to this receiver, since it is unknown which one it will take."""
        self.unpaired.add(receiver)
        for key, paired in list(self.rounds.items()):
            call = next(iter(paired.calls.values()))
            is_for_it = paired.world is receiver.world and call.ranks[-1] == receiver.rank
            if is_for_it and call.name in ("send", "recv"):
                self.rounds.pop(key).needs.clear()

    def _report(self, calls: dict[int, Call]) -> None:
        lines = [
            f"rank {rank} calls {call}{_sizes(call)} at {call.stack[0]}: {call.stack[0].source}"
            for rank, call in calls.items()
        ]
        stacks = [call.stack for call in calls.values()]
        names = {call.name for call in calls.values()}
        if names == {"send", "recv"} or (
            len(names) == 1 and stacks.count(stacks[0]) == len(stacks)
        ):
            problem = "The ranks make this call with different arguments or tensors"
            fix = "Give every rank the same size, dtype and root. Pad tensors whose sizes differ."
        else:
            problem = (
                "The ranks have taken different branches, so their collectives no longer match"
            )
            fix = fix_for_branches(calls.values())
        place = branch_line(stacks)
        if logged := logged_by_some(calls.values()):
            problem, place, fix = "Only some ranks log this with sync_dist", logged, LOG_EVERYWHERE
        message = f"{problem}. On GPUs that hangs, or mixes up their data."
        message = "\n".join([message, *lines])
        self.run.stop(error("collective_mismatch", place, message, fix))


LOG_EVERYWHERE = "Log it on every rank, or with rank_zero_only=True and without sync_dist."


def logged_by_some(calls: Collection[Call]) -> Place | None:
    logs = [call.synced_logs for call in calls]
    return min(frozenset.union(*logs) - frozenset.intersection(*logs), default=None)


def fix_for_branches(calls: Collection[Call]) -> str:
    if name := next(filter(None, (call.within for call in calls)), None):
        return (
            f"Call {name} on every rank, since it needs all of them. Only what is done with its "
            "result, such as writing a file, belongs under a test of the rank."
        )
    fix = (
        "Make every rank call the same collectives in the same order: broadcast a decision before "
        "acting on it, {}give the ranks equally many batches{}."
    )
    if any("DDP" in call.remark for call in calls):
        return fix.format("", ", and let a lone rank use `model.module`")
    return fix.format("and ", "")


def _fits(one: Call, its_rank: int, other: Call, other_rank: int) -> bool:
    """Whether two ranks' calls in one round are compatible."""
    same_call = one.name == other.name or {one.name, other.name} == {"send", "recv"}
    if same_call and one.name != other.name and not one.is_nccl:  # gloo fills a larger buffer
        sent, received = (one, other) if one.name == "send" else (other, one)
        return sent.size <= received.size
    if not same_call or one.detail != other.detail:
        return False
    if one.splits and other.splits:
        here, there = one.ranks.index(its_rank), one.ranks.index(other_rank)
        (sends, expected), (sent_back, expected_there) = one.splits, other.splits
        # Slices and not indices, since a script may give too few sizes.
        to_other, from_one = sends[there : there + 1], expected_there[here : here + 1]
        to_one, from_other = sent_back[here : here + 1], expected[there : there + 1]
        return to_other == from_one and to_one == from_other
    return True


def _sizes(call: Call) -> str:
    return ", sending {} and expecting {}".format(*call.splits) if call.splits else ""
