"""Trains several configs from Python, so that one launch of the ranks serves many runs."""

import json
import sys

from demo import load_config, train
from devicesafe.failures import Terminated

if __name__ == "__main__":
    for overrides in json.loads(sys.argv[1]):
        print("run", *overrides, flush=True)
        try:
            train(load_config("configs/default.yaml", [*overrides, *sys.argv[2:]]))
        except Terminated as stop:
            print(stop)
