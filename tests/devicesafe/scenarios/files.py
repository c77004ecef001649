"""A file must have one writer, and its readers must wait for it."""

import contextlib
import os
import pickle
import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from scenario_parts import (
    ones,
    run_scenario,
    scenario,
)


@scenario("error unordered_read")
def reader_that_loses_the_race(rank):
    if rank == 0:
        time.sleep(1)
        Path("vocabulary.txt").write_text("a")
    Path("vocabulary.txt").read_text()  # fault


@scenario("error unordered_read")
def reader_that_wins_the_race(rank):
    time.sleep(rank)
    if rank == 0:
        Path("vocabulary.txt").write_text("a")
    Path("vocabulary.txt").read_text()  # fault


@scenario("warning two_writers")
def folder_made_by_whoever_comes_first(rank):
    time.sleep(rank / 2)
    if not os.path.exists("logs"):
        os.makedirs("logs")  # fault


@scenario()
def folder_made_by_all(rank):
    if not os.path.exists("logs"):
        os.makedirs("logs", exist_ok=True)
    Path("logs/more").mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkdir("others")


@scenario()
def temporary_files_and_trees_in_one_folder(rank):
    with tempfile.NamedTemporaryFile(dir="."):
        os.makedirs(f"rank{rank}/logs")
    os.makedirs("logs", exist_ok=True)
    shutil.rmtree(shutil.copytree(f"rank{rank}", f"copy{rank}"))
    assert pickle.loads(pickle.dumps(os.stat)) is os.stat


@scenario()
def file_announced_through_a_store(rank):
    store = dist.FileStore("store", 2)
    if rank == 0:
        torch.save(1, "state.pt")
        store.set("saved", "")
    store.wait(["saved"])
    torch.load("state.pt")


@scenario(ranks=3)
def file_handed_along_a_chain(rank):
    if rank == 0:
        Path("note.txt").write_text("a")
    else:
        dist.recv(ones(1), rank - 1)
    if rank == 2:
        Path("note.txt").read_text()
    else:
        dist.send(ones(1), rank + 1)


if __name__ == "__main__":
    run_scenario(globals())
