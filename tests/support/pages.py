"""Reads the docs' Markdown pages, and follows them as a reader would."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from rendering import REPO
from running import run

CODE_BLOCK = re.compile(
    r"(?:^`(?P<file>\S+)`:\n\n)?^```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S
)


class Block(NamedTuple):
    file: str | None  # named on the line before the block, if the reader is to save it
    language: str
    code: str


def blocks(page):
    text = Path(page).read_text("utf-8")
    return [Block(**match.groupdict()) for match in CODE_BLOCK.finditer(text)]


def code(page, language):
    return [block.code for block in blocks(page) if block.language == language]


def prose(page):
    return CODE_BLOCK.sub("", Path(page).read_text("utf-8"))


def links(page):
    """The targets of the page's links and images, apart from those on the web."""
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def moved_names():
    """The changelog's table, from each dotted name that has moved to its new one."""
    return dict(re.findall(r"^\| `(\S+)` \| `(\S+)`", (REPO / "CHANGELOG.md").read_text(), re.M))


def shell(script, env=None, status=0):
    """Runs commands from a page. torchrun is told to stay on the loopback interface."""
    script = script.replace("--standalone", "--standalone --local-addr=127.0.0.1")
    return run(["bash", "-ec", script], status, timeout=1500, env=env)


def follow(page, env):
    """Saves the page's files and runs its code in the working directory, from top to bottom.

    Returns what all of it printed. docs/development.md says what each kind of block means.
    """
    results = []
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.code, "utf-8")
        elif block.language == "bash":
            results.append(shell(block.code, env))
        elif block.language == "python":
            results.append(run(["python", "-c", block.code], env=env, timeout=900))
        elif block.language == "console":
            command, _, shown = block.code.removeprefix("$ ").partition("\n")
            assert shown in shell(f"{command} 2>&1 || true", env).stdout
    stdout = "".join(result.stdout for result in results)
    stderr = "".join(result.stderr for result in results)
    return subprocess.CompletedProcess(page, 0, stdout, stderr)
