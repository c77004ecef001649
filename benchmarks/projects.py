"""The generated projects. They lie side by side, and the suites run inside `demo`."""

from pathlib import Path

REPO = Path(__file__).parents[1]
SLUGS = {"denoise": "demo", "frames": "demo_frames", "segment": "demo_segment"}


def project(task: str) -> Path:
    return Path.cwd().with_name(SLUGS[task])
