"""The manual's commands run, and its examples and tables are true."""

import csv
import re
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from PIL import Image

from demo.config import Config, load_config
from demo.config.saved import flatten
from installing import copy_repo, isolate_cookiecutter, make_venv
from rendering import REPO, SLUGS, project, render
from running import python, run, summary

exhaustive = pytest.mark.exhaustive


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", Path(page).read_text(), re.M | re.S)


def shell(script, env, **options):
    return run(["bash", "-ec", script], env=env, timeout=900, **options).stdout


def prepare(folder):
    """Shortens the default run, and gives `make` an environment that already has torch."""
    config = folder / "configs/default.yaml"
    text = re.sub(r"max_steps: \d+", "max_steps: 2", config.read_text())
    config.write_text(text.replace("crop: 64", "crop: 16").replace("crop: 512", "crop: 32"))
    env = make_venv(folder / ".venv")
    for name, module in (("pip", "pip"), ("torchrun", "torch.distributed.run")):
        script = folder / ".venv/bin" / name
        script.write_text(f'#!/bin/sh\nexec {folder}/.venv/bin/python -m {module} "$@"\n')
        script.chmod(0o755)
    return env


@exhaustive
@pytest.mark.parametrize("task", SLUGS)
def test_both_readmes(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    copy_repo(tmp_path / "OWNER/cookiecutter-devicesafe")
    isolate_cookiecutter(tmp_path, monkeypatch)
    generate, train = blocks(REPO / "README.md", "bash")[0].splitlines()
    answers = f"\\n\\n{['denoise', 'frames', 'segment'].index(task) + 1}\\n"
    shell(f"printf '{answers}' | {sys.executable} -m {generate}", env=None)
    env = prepare(folder := tmp_path / "my_experiment")
    assert "Finished 2 steps" in shell(train, env)

    train, first_steps, _daily_loop, *others = blocks(folder / "README.md", "bash")
    shell("".join([train, first_steps, *others]), env, cwd=folder)
    assert list((folder / "predictions").rglob("*.png"))
    assert [summary(folder / "runs" / name)["devices"] for name in ("two", "rehearsal")] == [2, 4]


@exhaustive
@pytest.mark.parametrize("task", SLUGS)
def test_the_readmes_daily_loop(tmp_path, task):
    env = prepare(folder := render(tmp_path, task=task))
    train, _first_steps, loop, *_ = blocks(folder / "README.md", "bash")
    shell(f"{train}source .venv/bin/activate\n{loop}", env, cwd=folder)
    assert len(list(folder.glob("runs/**/summary.json"))) == 7
    example = "".join(blocks(folder / "README.md", "python")) + "print(len(outputs[0]))"
    assert run(["python", "-c", example], env=env, cwd=folder).stdout == "5\n"


def test_the_readme_shows_what_the_checker_prints(tmp_path, monkeypatch):
    shown, _hang = blocks(REPO / "README.md", "text")
    monkeypatch.chdir(render(tmp_path))
    monkeypatch.setenv("PYTHONPATH", "src")
    file = Path("src/my_experiment/losses/gradient.py")
    bug = shown.splitlines()[1].strip()
    file.write_text(re.sub(r'self.register_buffer\("filter_x".*', bug, file.read_text()))
    settings = [
        "loss.terms.gradient._target_=my_experiment.losses.GradientLoss",
        "data.train.crop=8",
    ]
    assert run(python("check", *settings, package="my_experiment"), status=1).stdout.startswith(
        shown
    )


@exhaustive
def test_the_readmes_checker_commands(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nNet = torch.nn.PReLU\ndef inputs():\n    return (torch.rand(4, 2),)\n"
    )
    (tmp_path / "train.py").write_text("import torch\nprint(torch.ones(1).cuda(1).device)\n")
    alias = f'devicesafe() {{ {sys.executable} -m demo.devicesafe "$@"; }}\n'
    commands = blocks(REPO / "README.md", "bash")[1]
    on_loopback = commands.replace("--standalone", "--standalone --local-addr=127.0.0.1")
    out = shell(alias + on_loopback, env=None, cwd=tmp_path)
    assert "0 errors" in out
    assert out.count("cuda:1") == 2


@exhaustive
def test_the_classifier_example(tmp_path, monkeypatch):
    page = REPO / "docs/your-own-task.md"
    monkeypatch.chdir(render(tmp_path))
    monkeypatch.setenv("PYTHONPATH", "src")
    dataset, model, loading = blocks(page, "python")
    names = re.findall(r"`((?:src|configs)/\S+)`:", page.read_text())
    for name, text in zip(names, [dataset, model, *blocks(page, "yaml")], strict=True):
        Path(name).write_text(text)
    # Two photographs stand in for the classes, cut into strips.
    for label, photo in (("cat", "chelsea"), ("dog", "rocket")):
        for strip in range(6):
            (folder := Path("pets", "val" if strip % 3 == 1 else "train", label)).mkdir(
                parents=True, exist_ok=True
            )
            with Image.open(f"samples/val/{photo}.jpg") as image:
                image.crop((40 * strip, 0, 40 * strip + 40, 160)).save(folder / f"{strip}.png")
    script = blocks(page, "bash")[0].replace("python", sys.executable)
    assert re.search(r"^samples 4, loss \S+, accuracy 1$", shell(script, env=None), re.M)
    with open("predictions/predictions.csv", newline="") as file:
        labels = {row["file"]: row["label"] for row in csv.DictReader(file)}
    assert labels == {f"{pet}/{n}.png": pet for pet in ("cat", "dog") for n in (1, 4)}
    run([sys.executable, "-c", loading])


def test_the_python_example(workdir, capsys):
    (example,) = blocks(REPO / "docs/tasks.md", "python")
    exec(example.replace("my_experiment", "demo"))
    assert f"0.0001 {summary('runs/0.0001')['val']['loss']}" in capsys.readouterr().out


def test_every_key_is_documented(tmp_path):
    page = REPO / "docs/configuration.md"
    rows = re.findall(r"^\| (`.*?) \|", page.read_text().partition("## Callbacks")[0], re.M)
    assert set(re.findall(r"`(.*?)`", " ".join(rows))) == set(dict(flatten(asdict(Config()))))
    (example := render(tmp_path) / "configs/example.yaml").write_text(*blocks(page, "yaml"))
    assert load_config(example).optimizer == {"_target_": "torch.optim.Adam", "lr": 0.001}


def test_quoted_lines_are_in_the_source():
    source = "".join(file.read_text() for file in project("denoise").glob("src/**/*.py"))
    quotes = blocks(REPO / "docs/device-safe-modules.md", "python")
    assert [quote in source for quote in quotes] == [True] * 5


def test_links_lead_somewhere():
    for page in [REPO / "README.md", *REPO.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
                assert anchor in [re.sub(r"\W+", "-", each.lower()) for each in headings]
