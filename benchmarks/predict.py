"""Peak resident memory of `predict` on a 24-megapixel photograph, on the CPU."""

from collections.abc import Iterator
from pathlib import Path

from .large_images import mosaic, photographs
from .projects import SLUGS, project
from .timing import Row, peak_bytes, python

ON_CPU = ["trainer.accelerator=cpu", "trainer.devices=1"]


def run() -> Iterator[Row]:
    clip = Path("24_megapixels").absolute()
    clip.mkdir()
    for number in range(5):
        mosaic(photographs(), (6000, 4000), seed=number).save(clip / f"{number}.jpg")
    peaks = []
    for task, slug in SLUGS.items():
        one_step = ["trainer.max_steps=1", "data.val.crop=32", "run_dir=one_step", *ON_CPU]
        python("-m", slug, "train", *one_step, cwd=project(task))
        source = clip if task == "frames" else clip / "0.jpg"
        arguments = ["one_step/checkpoints/last.ckpt", str(source), "--out=predictions", *ON_CPU]
        peaks.append(peak_bytes("-m", slug, "predict", *arguments, cwd=project(task)))
    result = "; ".join(f"{peak / 1e9:.2f} GB" for peak in peaks)
    measure = f"Peak memory of `predict` at 24 megapixels: {'; '.join(SLUGS)}"
    yield Row(measure, "", result, "under 2 GB")
