"""The commands in both READMEs run, and the output that they show is real."""

import re
from pathlib import Path

import pytest

from installing import make_venv
from pages import code, follow, shell
from rendering import REPO, SLUGS, render
from running import python, run, summary

README = REPO / "README.md"
IN_A_CLONE, NEW_PROJECT, EXISTING_PROJECT = code(README, "bash")


def shorten(config):
    config.write_text(re.sub(r"max_steps: \d+", "max_steps: 2", config.read_text()))


@pytest.mark.exhaustive
def test_the_commands_for_a_clone(template, monkeypatch):
    monkeypatch.chdir(template)
    shorten(next(template.rglob("denoise.yaml")))
    env = make_venv(".venv")
    Path(".venv/installed").touch()  # it borrows our packages
    demo, test = IN_A_CLONE.splitlines()
    shell(demo, env)
    assert summary("build/my_experiment/runs/default")["steps"] == 2
    # A real `make test` would run this suite again.
    assert "pytest" in shell(test.replace("make", "make --dry-run"), env).stdout


@pytest.mark.exhaustive
def test_the_commands_for_a_new_project(template):
    env = make_venv("tools")
    install, generate, train = NEW_PROJECT.splitlines()
    generate = re.sub(r"https://\S+", str(template), generate)
    shell(f"{install}\nyes '' | {generate}", env)  # the default answers
    assert Path("my_experiment/.cruft.json").exists()

    shorten(Path("my_experiment/configs/default.yaml"))
    shell(train, make_venv("my_experiment/.venv"))
    assert summary("my_experiment/runs/default")["steps"] == 2


@pytest.mark.exhaustive
def test_the_commands_for_an_existing_project(workdir):
    Path("model.py").write_text(
        "import torch\nNet = torch.nn.PReLU\ndef inputs():\n    return (torch.rand(4, 2),)\n"
    )
    Path("train.py").write_text("import torch\nprint(torch.ones(1).cuda(1).device)\n")
    command = " ".join(python(package="devicesafe"))  # test_installing.py runs the wheel's
    printed = shell(EXISTING_PROJECT.replace("devicesafe", command)).stdout
    assert "0 errors" in printed
    assert printed.count("cuda:1") == 2


def test_the_readme_shows_what_the_checker_prints(tmp_path, monkeypatch):
    shown = code(README, "text")[0]
    monkeypatch.chdir(render(tmp_path))
    monkeypatch.setenv("PYTHONPATH", "src")
    file = Path("src/my_experiment/losses/gradient.py")
    faulty_line = shown.splitlines()[1].strip()
    file.write_text(re.sub(r'self.register_buffer\("filter_x".*', faulty_line, file.read_text()))
    use_it = "loss.terms.gradient._target_=my_experiment.losses.GradientLoss"
    check = python("check", use_it, "data.train.crop=8", package="my_experiment")
    assert run(check, status=1).stdout[: len(shown)] == shown


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", SLUGS)
def test_the_generated_readme(enter_project, task):
    env = enter_project(task)
    readme = Path("README.md")
    # test_generated_projects.py runs the project's own tests, and test_template.py its linters.
    readme.write_text(readme.read_text().replace("make test", "make --dry-run test"))
    printed = follow(readme, env).stdout
    assert "Finished 2 steps" in printed
    assert "pytest" in printed
    assert list(Path("predictions").rglob("*.png"))
