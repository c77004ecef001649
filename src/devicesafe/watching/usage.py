"""What a run needs: each GPU's peak memory, the hosts' RAM, and the bytes that a step sends."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, get_args

from ..places import Place
from ..simulator.accounts import LINES_SHOWN, Peak, Purpose
from ..sizes import format_size

PURPOSES: tuple[Purpose, ...] = get_args(Purpose)


@dataclass
class Usage:
    gpus: int = 0  # on each node
    limit: int | None = None  # each GPU's memory
    has_overflowed: bool = False
    peaks: dict[int, Peak] = field(default_factory=dict)  # GPUs are numbered across the nodes
    host: dict[int, int] = field(default_factory=dict)  # by rank, under --shapes-only
    traffic: dict[int, dict[str, int]] = field(default_factory=dict)  # by rank and collective

    def add_peak(self, node: int, gpu: int, peak: Peak) -> None:
        number = node * self.gpus + gpu
        if peak.total() >= self.peaks.get(number, Peak()).total():
            self.peaks[number] = peak

    def totals(self) -> dict[int, int]:
        return {gpu: peak.total() for gpu, peak in sorted(self.peaks.items())}

    @property
    def fits(self) -> bool | None:
        if self.limit is None:
            return None
        return not self.has_overflowed and max(self.totals().values(), default=0) <= self.limit

    def to_json(self) -> dict[str, Any]:
        memory = [
            {
                "gpu": gpu,
                "node": gpu // self.gpus if self.gpus else 0,
                "peak_bytes": peak.total(),
                **{purpose: _by_purpose(peak)[purpose] for purpose in PURPOSES},
                "lines": [place._asdict() | {"bytes": size} for place, size in _by_line(peak)],
            }
            for gpu, peak in sorted(self.peaks.items())
        ]
        communication = [
            {"rank": rank, "bytes_per_step": sum(sizes.values()), "by_collective": sizes}
            for rank, sizes in sorted(self.traffic.items())
        ]
        host = [{"rank": rank, "peak_bytes": size} for rank, size in sorted(self.host.items())]
        return {
            "memory": memory,
            "fits": self.fits,
            "communication": communication,
            "host_memory": host,
        }

    def __str__(self) -> str:
        parts = (self._table(), self._largest_lines(), [*self._verdict(), *self._ranks()])
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _table(self) -> list[str]:
        cells = {
            gpu: (peak.total(), *map(_by_purpose(peak).__getitem__, PURPOSES))
            for gpu, peak in self.peaks.items()
            if peak
        }
        shown = {gpu: tuple(map(format_size, sizes)) for gpu, sizes in cells.items()}
        rows = [(numbers, *sizes) for sizes, numbers in grouped(shown).items()]
        rows = [("GPU", "peak", *(name.replace("_", " ") for name in PURPOSES)), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.rjust, row, widths)) for row in rows] if shown else []

    def _largest_lines(self) -> list[str]:
        if not any(self.peaks.values()):
            return []
        gpu = max(sorted(self.peaks), key=lambda gpu: self.peaks[gpu].total())
        peak = self.peaks[gpu]
        lines = [pair for pair in _by_line(peak) if pair[1] >= peak.total() / 100]
        listed = (f"{format_size(size):>12}  {place}  {place.source}" for place, size in lines)
        return [f"At the peak of GPU {gpu}, these lines hold the most:", *listed]

    def _verdict(self) -> list[str]:
        if self.limit is None or not self.peaks:
            return []
        limit, spare = format_size(self.limit), self.limit - max(self.totals().values())
        if self.fits:
            return [f"It fits {limit}, with {format_size(spare)} left for CUDA's own needs."]
        return [f"It does not fit {limit}. Without --memory, the run goes on to its whole peak."]

    def _ranks(self) -> list[str]:
        sent = {
            rank: ", ".join(f"{format_size(size)} by {name}" for name, size in sizes.items())
            for rank, sizes in self.traffic.items()
            if sizes
        }
        lines = [
            f"Each step communicates, on rank {ranks}: {text}."
            for text, ranks in grouped(sent).items()
        ]
        if self.host:
            others = [size for rank, size in self.host.items() if rank]
            sizes = f"{format_size(self.host.get(0, 0))} on rank 0"
            sizes += f", and {format_size(max(others))} on any other" if others else ""
            lines.append(f"Large tensors in the host's RAM, at most: {sizes}.")
        return lines


def grouped(values: dict[int, Any]) -> dict[Any, str]:
    """Maps each value to the numbers that have it, written as "0-3,6"."""
    runs: dict[Any, list[list[int]]] = defaultdict(list)
    for number, value in sorted(values.items()):
        if runs[value] and runs[value][-1][1] == number - 1:
            runs[value][-1][1] = number
        else:
            runs[value].append([number, number])
    return {
        value: ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)
        for value, spans in runs.items()
    }


def _by_purpose(peak: Peak) -> Counter[Purpose]:
    sizes: Counter[Purpose] = Counter()
    for (purpose, _), size in peak.items():
        sizes[purpose] += size
    return sizes


def _by_line(peak: Peak) -> list[tuple[Place, int]]:
    sizes: Counter[Place] = Counter()
    for (_, place), size in peak.items():
        sizes[place] += size
    return sizes.most_common(LINES_SHOWN)
