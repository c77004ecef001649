"""Finds a rank that reads what another node has written into its own temp folder."""

import os
from pathlib import Path

from ...findings import Finding
from ...watching.nodes import temp_folder
from ...watching.report import error
from ...watching.run import Judge, Process, Run, RunEnded
from .accesses import Access

FIX = (
    "Write it once on each node, under `if local_rank == 0:`, or put it on a file system that "
    "all nodes share."
)


class NodeFileJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # By the path within a temp folder, and then by the node that did it.
        self.written: dict[Path, dict[int, tuple[Access, int]]] = {}
        self.missed: dict[Path, tuple[Access, Process]] = {}

    def on_access(self, event: Access, sender: Process) -> None:
        setup, node, path = self.run.setup, sender.status.node, Path(event.path)
        folders = (temp_folder(setup, number) for number in range(setup.nodes))
        if setup.nodes == 1 or not (folder := next(filter(path.is_relative_to, folders), None)):
            return
        name, is_foreign = path.relative_to(folder), folder != temp_folder(setup, node)
        if event.mode not in ("read", "remove"):
            self.written.setdefault(name, {}).setdefault(node, (event, sender.rank))
        elif event.mode == "read" and node not in self.written.get(name, {}):
            if not os.path.exists(path):  # the script may expect that, so only a crash counts
                self.missed[name] = event, sender
            elif is_foreign and (finding := self._explain(name, event, sender)):
                self.run.add(finding)

    def on_end(self, event: RunEnded, sender: None) -> None:
        for name, (read, reader) in self.missed.items():
            if finding := self._explain(name, read, reader):
                self.run.causes[read.place] = finding

    def _explain(self, name: Path, read: Access, reader: Process) -> Finding | None:
        writers = self.written.get(name, {})
        if not writers or reader.status.node in writers:
            return None
        write, rank = writers[node := min(writers)]
        message = (
            f"Rank {rank} writes {name} here, to the local disk of node {node}. Rank {reader.rank} "
            f"reads it at {read.place}, but is on node {reader.status.node}, which has its own "
            "temp folder."
        )
        return error("other_node", write.place, message, FIX)
