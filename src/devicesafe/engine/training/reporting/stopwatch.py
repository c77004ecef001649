"""Measures training throughput and the wait for data, leaving out validation and saving."""

import math
import time


class Stopwatch:
    def __init__(self) -> None:
        self.totals = {"samples": 0.0, "waiting": 0.0, "working": 0.0}
        self.last_read = dict(self.totals)
        self.mark = time.perf_counter()

    def lap(self, spent_on: str | None = None, samples: int = 0) -> float:
        """Returns the seconds since the last lap, and adds them to `spent_on` if that is given."""
        before, self.mark = self.mark, time.perf_counter()
        self.totals["samples"] += samples
        if spent_on:
            self.totals[spent_on] += self.mark - before
        return self.mark - before

    def read(self, whole_run: bool = False) -> dict[str, float]:
        """Returns the figures since the last reading, or for the whole run."""
        since = {} if whole_run else self.last_read
        samples, waiting, working = (
            total - since.get(name, 0) for name, total in self.totals.items()
        )
        self.last_read = dict(self.totals)
        seconds = waiting + working or math.inf  # a start may have had only a validation left
        return {"samples_per_second": samples / seconds, "data_wait_share": waiting / seconds}
