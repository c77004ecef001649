"""Trial runs before the first step, on a copy of the objective.

They find out what the objective needs in order to equal a plain loop on one device, and refuse a
run for which that cannot be done.

assembly.py          builds the parts for `train` and `evaluate`, with the verdict. Start here
cautions.py          looks for what would make the result depend on the devices or an interruption
findings.py          what is found
reduction.py         whether the loss is a mean over samples, a sum, or needs the whole batch
state.py             what a forward pass changes: parameters, buffers, attributes
lightning_module.py  how a LightningModule's logs and state are put together
metrics.py           tries the metrics on a validation batch
probe.py             runs the objective whole and in micro-batches, for all of these
"""

from .assembly import has_noise, parts_for_evaluation, parts_for_training
from .cautions import preflight
from .findings import Caution

__all__ = ["Caution", "has_noise", "parts_for_evaluation", "parts_for_training", "preflight"]
