"""Reads a config, checks it, and builds the objects that it names. It imports no torch.

schema.py            every key, with its default
loading.py           merges the defaults, the files and `key=value` overrides
parsing.py           reads YAML and overrides
conversion.py        converts text to the number or truth value that a key or an argument takes
limits.py            refuses a config that is too large or too deep
habits.py            translates or explains Hydra's and Lightning's spellings
checks.py            checks the keys and the values
defaults.py          fills in the defaults that depend on other keys
datasets.py          finds the dataset blocks that read the same files
lightning_blocks.py  lets a config name a LightningModule and a LightningDataModule
targets.py           builds an object from a `_target_` block
saved.py             writes a run's config, and compares it with another
moved.py             migrates targets that have moved into the library
restoring.py         rebuilds a checkpoint's config
trust.py             decides which of a checkpoint's blocks may be built
environment.py       finds text from `${oc.env:...}`, of which only the reference is stored
credentials.py       recognises credentials by name, and removes a logger's own key
nested.py            walks a config's nested values
json_schema.py       describes the keys to editors
key_table.py         describes the keys as a table, for the manual
"""

from .loading import load_config
from .restoring import restore_config
from .schema import Config
from .targets import build, locate

__all__ = ["Config", "build", "load_config", "locate", "restore_config"]
