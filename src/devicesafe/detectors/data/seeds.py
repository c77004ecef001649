"""Remembers who has last seeded torch, since a library may overwrite the script's own seed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...places import Place, calling_library, user_line
from ...watching.hooks import around

FIXES = {  # by library
    "transformers": (
        "The Trainer sets its seed on every rank, whatever was set before. Seed again in a "
        "TrainerCallback's on_train_begin: torch.manual_seed(args.seed + args.process_index)."
    ),
    "lightning": "Seed again in on_train_start: torch.manual_seed(seed + self.global_rank).",
    "accelerate": "Call set_seed(seed, device_specific=True).",
}
BY_RANK = "Seed each rank differently once the model is built: seed + rank."


class Seeding(NamedTuple):
    place: Place | None = None
    library: str = ""

    @property
    def fix(self) -> str:
        return FIXES.get(self.library, BY_RANK)


class SeedProbe:
    latest = Seeding()

    @around("torch:manual_seed")
    def seed(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.latest = Seeding(user_line(), calling_library())
        return original(*args, **kwargs)
