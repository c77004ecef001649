"""Writes metrics.csv and preview images, and formats scores as text."""

import csv
import io
import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ....failures import warn
from ...system.atomic import replacing, unused_name


class MetricsFile:
    """metrics.csv, with a row per logged step. It drops rows after `start`, which will repeat."""

    def __init__(self, path: Path, start: int) -> None:
        self.path = path
        self.columns = ["step"]
        try:
            kept = [row for row in self._read() if float(row["step"]) <= start]
        except (ValueError, KeyError, csv.Error):
            kept, aside = [], path.rename(unused_name(path))
            warn(f"another program has changed the format of {path}. It is now {aside}.")
        self._rewrite(kept)

    def append(self, row: dict[str, Any]) -> None:
        if row.keys() - self.columns:  # the header grows
            self._rewrite([*self._read(), row])
        else:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)

    def _read(self) -> list[dict[str, Any]]:
        text = self.path.read_bytes().decode("utf-8-sig") if self.path.exists() else ""
        reader = csv.DictReader(io.StringIO(text, newline=""), strict=True)
        rows: list[dict[Any, Any]] = [row for row in reader if any(row.values())]
        if text and ("step" not in (reader.fieldnames or ()) or any(None in row for row in rows)):
            raise ValueError("the rows do not fit the header")
        if rows and not text.endswith("\n") and None in rows[-1].values():
            rows.pop()  # a kill has cut the last line
        return rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(key for row in rows for key in row)]))
        writer = csv.DictWriter(text := io.StringIO(), self.columns)
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self.path) as file:
            file.write(text.getvalue().encode())


def write_preview(panels: list[Tensor], path: Path) -> Tensor:
    """Saves batches of images side by side as a PNG, one sample per row. Returns that image."""
    rows = torch.cat([panel[:4].float().cpu().expand(-1, 3, -1, -1) for panel in panels], dim=3)
    image = (torch.cat(list(rows), dim=1).nan_to_num().clamp(0, 1) * 255).round().byte()
    with replacing(path) as file:
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG", compress_level=1)
    return image


def describe(scores: dict[str, float], baseline: dict[str, float] | None = None) -> str:
    """Formats scores as one line, such as "loss 0.1, psnr 28 (baseline 20)"."""
    parts = []
    for name, value in scores.items():
        beside = f" (baseline {baseline[name]:.4g})" if baseline and name in baseline else ""
        is_count = name.rpartition("/")[2] == "samples"
        parts.append(f"{name} {value if is_count else f'{value:.4g}'}{beside}")
    return ", ".join(parts)


def strict_json(scores: dict[str, float]) -> dict[str, float | None]:
    """Replaces NaN and infinity with None, since JSON has neither."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}
