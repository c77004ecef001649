"""Keep the chosen task's files, and say what to do next."""

import json
import shutil
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | tojson }}""")
LIBRARY_URL = json.loads(r""" {{ cookiecutter | library_url | tojson }} """)
TASKS = {
    "denoise": ["denoise.py"],
    "frames": ["frames.py"],
    "segment": ["segment.py", "distances.py"],
    "pairs": ["pairs.py"],
}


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


if __name__ == "__main__":
    slug = ANSWERS["project_slug"]
    keep_only(ANSWERS["task"], slug)
    print(f"Created {slug}. Next:\n\n    cd {slug}\n    make train\n")
    print("README.md says what to edit, and where the manual is.")
    if LIBRARY_URL.startswith(("file:", "git+file:")):
        print(
            f"\nIt installs its library from this machine: {LIBRARY_URL}\n"
            "For another one, such as its CI, change that line of pyproject.toml to\n"
            "git+https://HOST/cookiecutter-devicesafe@COMMIT."
        )
