"""devicesafe is a versioned copy in each project, and the project's own tools leave it alone."""

import re
import tomllib

import pytest

from demo.devicesafe.__main__ import main
from rendering import REPO, project, render
from running import python, run

FAULTY_CODE = "import os\nnumber:int='one'\n"  # an unused import, bad format and a wrong type


def test_its_version_is_the_templates(capsys):
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"devicesafe {version}\n"


def test_its_readme_links_to_each_folder():
    package = project("denoise") / "src/demo/devicesafe"
    links = re.findall(r"\]\((.*?)\)", (package / "README.md").read_text())
    folders = {file.parent.name for file in package.glob("*/__init__.py")}
    assert {link for link in links if (package / link).is_dir()} == folders


def test_github_counts_it_as_vendored(tmp_path):
    folder = render(tmp_path, project_slug="net")
    run(["git", "init", "--quiet"], cwd=folder)
    files = ["src/net/devicesafe/checker/report.py", "src/net/objective.py"]
    printed = run(["git", "check-attr", "linguist-vendored", *files], cwd=folder).stdout
    assert [line.split()[-1] for line in printed.splitlines()] == ["set", "unspecified"]


@pytest.mark.parametrize(
    "command",
    [
        "ruff check",
        "ruff check src/net/devicesafe/planted.py src/net/planted.py",
        "ruff format --check",
        pytest.param("mypy", marks=pytest.mark.exhaustive),
    ],
)
def test_the_projects_tools_report_only_the_users_code(tmp_path, command):
    folder = render(tmp_path, project_slug="net")
    (folder / "src/net/devicesafe/planted.py").write_text(FAULTY_CODE)
    (folder / "src/net/planted.py").write_text(f"from .devicesafe import planted\n{FAULTY_CODE}")
    tool, *arguments = command.split()
    printed = run(python(*arguments, package=tool), cwd=folder, status=1).stdout
    assert "src/net/planted.py" in printed
    assert "devicesafe/" not in printed
