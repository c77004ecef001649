"""How a run is set up, beyond its GPUs. Every process of the run reads it from the environment."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Literal

VARIABLE = "DEVICESAFE_SETUP"
# The runs of `compare`: the one on N GPUs, and the one that is held against it.
Role = Literal["", "reference", "one_gpu", "resumed"]


@dataclass(frozen=True)
class Setup:
    folder: str = ""  # the run's own, inside the command's scratch folder
    nodes: int = 1
    shapes_only: bool = False
    role: Role = ""
    resumes: bool = False  # the comparison is with a resumed run
    # One GPU then gets the ranks' batches in turn. Under --resume, weights alone are a checkpoint.
    is_second_try: bool = False

    @property
    def hides_files(self) -> bool:
        """Whether what the run writes is kept from the user's files."""
        return self.shapes_only or bool(self.role)

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def of_this_process(cls) -> "Setup":
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))
