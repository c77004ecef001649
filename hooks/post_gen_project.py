"""Keep the chosen task's files, adapt the manual to the project, and say what to do next."""

import json
import re
import shutil
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | tojson }}""")
TASKS = {
    "denoise": ["denoise.py"],
    "frames": ["frames.py", "clips.py", "series.py"],
    "segment": ["segment.py", "masks.py", "pairs.py", "class_map.py", "mask_summary.py"],
}

# The manual holds no Jinja, so that it can be read in the template's repository too. It calls the
# package by this name, and puts a passage that applies to only some tasks between two comments.
PACKAGE_IN_MANUAL = "my_experiment"
TASK_PASSAGE = re.compile(
    r"^<!-- only: (?P<tasks>[\w ]+) -->\n(?P<text>.*?)^<!-- end -->\n", re.M | re.S
)


def keep_only(task: str, slug: str) -> None:
    Path(f"configs/{task}.yaml").rename("configs/default.yaml")
    for sample in list(Path("samples", task).iterdir()):
        sample.rename(Path("samples", sample.name))
    for other, modules in TASKS.items():
        shutil.rmtree(Path("samples", other))
        if other != task:
            Path(f"configs/{other}.yaml").unlink()
            Path(f"tests/test_{other}.py").unlink()
            for module in modules:
                Path("src", slug, "data", module).unlink()
    for cache in list(Path().rglob("__pycache__")):  # pip compiles an installed template
        shutil.rmtree(cache)


def adapt_manual(task: str, slug: str) -> None:
    def keep_or_drop(passage: re.Match[str]) -> str:
        return passage["text"] if task in passage["tasks"].split() else ""

    for page in Path("docs").rglob("*.md"):
        text = TASK_PASSAGE.sub(keep_or_drop, page.read_text(encoding="utf-8"))
        page.write_text(text.replace(PACKAGE_IN_MANUAL, slug), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    slug = ANSWERS["project_slug"]
    keep_only(ANSWERS["task"], slug)
    adapt_manual(ANSWERS["task"], slug)
    print(f"Created {slug}. Next:\n\n    cd {slug}\n    make train\n")
    print("README.md says what to edit, and docs/ holds the manual.")
