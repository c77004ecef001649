"""What the docs name exists: links, files, commands, config keys and quoted source."""

import inspect
import pkgutil
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml

from demo import load_config
from devicesafe.engine.cli import make_parsers, parse_arguments
from pages import anchors, blocks, code, links, prose
from rendering import MANUAL, REPO, SLUGS, TEMPLATE, project

MANUAL_PAGES = sorted(MANUAL.rglob("*.md"))
REPO_PAGES = [*REPO.glob("*.md"), *MANUAL_PAGES, *TEMPLATE.rglob("*.md")]


def broken_links(pages, root):
    broken = []
    for page in pages:
        for link in links(page):
            path, _, anchor = unquote(link).partition("#")
            target = (page.parent / path).resolve() if path else page
            exists = target.exists() and target.is_relative_to(root.resolve())
            if not exists or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    return broken


def test_links_resolve_in_this_repository():
    assert broken_links(REPO_PAGES, REPO) == []


def test_the_index_lists_every_page():
    pages = {page.relative_to(MANUAL).as_posix() for page in MANUAL.rglob("*.md")}
    assert pages - set(links(MANUAL / "README.md")) == {"README.md"}


@pytest.mark.parametrize("task", SLUGS)
def test_a_projects_readme_links_to_nothing_that_it_lacks(task):
    assert broken_links(project(task).rglob("*.md"), project(task)) == []


def test_the_source_files_that_the_manual_names_exist():
    library = REPO / "src/devicesafe"
    places = [REPO, library, library / "engine", TEMPLATE, TEMPLATE / "src" / TEMPLATE.name]
    for page in MANUAL_PAGES:
        for name in re.findall(r"`(\w+/[\w/]+\.(?:py|sbatch))`", prose(page)):
            name = name.replace("my_experiment", TEMPLATE.name)
            assert any((place / name).exists() for place in places), f"{page.name}: {name}"


@pytest.mark.parametrize("package", ["devicesafe", "devicesafe.engine", "devicesafe.images"])
def test_the_librarys_page_lists_exactly_the_public_names(package):
    section = prose(MANUAL / "library.md").split(f"## `{package}`\n")[1].split("\n#")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.M))
    assert sorted(re.findall(r"`(\w+)[(`]", first_cells)) == sorted(import_module(package).__all__)


def test_the_tests_that_the_repositorys_docs_name_exist():
    for page in REPO.glob("docs/*.md"):
        for name in re.findall(r"\btests/[\w/.]*\w", prose(page)):
            assert (REPO / name).exists(), f"{page.name}: {name}"


def test_the_table_of_config_keys_is_current(cli):
    """docs/development.md says how to renew it."""
    assert cli("schema", "--markdown").out == (MANUAL / "config-keys.md").read_text("utf-8")


def test_every_config_key_has_a_description(cli):
    rows = re.findall(
        r"^\| `(\S+)` \| .* \| (?:yes|no) \| (.*) \|$", cli("schema", "--markdown").out, re.M
    )
    descriptions = dict(rows)
    assert "over all devices" in descriptions["batch_size"]
    assert [key for key, description in descriptions.items() if not description] == []


def test_quoted_lines_are_in_the_source():
    source = "".join(file.read_text("utf-8") for file in project("denoise").glob("src/**/*.py"))
    quotes = code(MANUAL / "device-safe-modules.md", "python")
    assert [quote in source for quote in quotes] == [True] * 5


def test_yaml_snippets_load_on_top_of_the_default_config(tmp_path):
    default = project("denoise") / "configs/default.yaml"
    snippet = tmp_path / "snippet.yaml"
    for page in MANUAL_PAGES:
        for block in blocks(page):
            if block.language == "yaml" and not block.file:
                text = block.code.replace("my_experiment", "demo")
                snippet.write_text(yaml.safe_dump({"extends": str(default)}) + text)
                assert load_config(snippet) != load_config(default, ["run_dir=runs/snippet"]), page


def test_commands_that_no_test_can_run_have_valid_flags_and_keys(monkeypatch):
    """Such as those for a cluster. A synopsis, with its [brackets], is not a command."""
    monkeypatch.chdir(project("denoise"))
    texts = "".join(text for page in MANUAL_PAGES for text in code(page, "text"))
    commands = re.findall(r"-m my_experiment (train(?! +\[).*)", texts)
    for arguments in re.findall(r"scripts/train\.sbatch (.*)", texts):
        commands.append(arguments if arguments.startswith("sweep") else f"train {arguments}")
    assert len(commands) >= 3
    for command in commands:
        monkeypatch.setattr(sys, "argv", ["demo", *shlex.split(command, comments=True)])
        name, arguments = parse_arguments("demo")
        overrides = arguments["overrides"]
        if name == "sweep":
            overrides = [override.partition(",")[0] for override in overrides]
        load_config(arguments["config"], overrides)


@pytest.mark.parametrize(
    "command", ["train", "sweep", "runs", "evaluate", "predict", "export", "check", "schema"]
)
def test_the_synopsis_has_each_commands_flags(command):
    synopsis = code(MANUAL / "commands.md", "text")[0]
    (line,) = re.findall(rf"my_experiment {command} .*", synopsis)
    _top, parsers = make_parsers("demo")
    flags = set(re.findall(r"--[\w-]+", parsers[command].format_usage()))
    assert set(re.findall(r"--[\w-]+", line)) == flags


def test_every_code_block_has_a_language_that_the_tests_know():
    languages = {block.language for page in REPO_PAGES for block in blocks(page)}
    assert languages <= {"bash", "python", "console", "yaml", "text"}


@pytest.mark.parametrize("task", SLUGS)
def test_a_newcomer_has_under_400_lines_to_read(task):
    """The README, the config, the objective, and the dataset, model and loss that it names."""
    folder = project(task)
    package = folder / "src" / SLUGS[task]
    config = load_config(folder / "configs/default.yaml")
    dataset, model, loss = (
        pkgutil.resolve_name(block["_target_"])
        for block in (config.data.train, config.model, config.loss)
    )
    files = [folder / "README.md", folder / "configs/default.yaml", package / "objective.py"]
    files += [
        Path(inspect.getfile(dataset)),
        package / "models/unet.py",
        Path(inspect.getfile(loss)),
    ]
    lines = {file.name: len(file.read_text("utf-8").splitlines()) for file in files}
    lines[model.__name__] = len(inspect.getsource(model).splitlines())  # its file has all three
    assert sum(lines.values()) < 400, lines
