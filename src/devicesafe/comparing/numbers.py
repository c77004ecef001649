"""Records the numbers that a script reads from tensors, and those that it prints or logs."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..blame import pass_on
from ..detectors.fingerprints import is_plain
from ..detectors.training import BackwardPass
from ..places import Place, user_line
from ..simulator.events import OpRan, ValuesRead
from ..simulator.functions.gradients import in_backward
from ..simulator.placement import storage_notes, unsimulated
from ..watching.hooks import around
from .recorder import Recorder
from .records import Number, Read

NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.(\d+))?(?:[eE]([-+]?\d+))?(?!\.\d)")
SMALL = 16  # elements, up to which a tensor may hold scores
MOST_LINES, LONGEST = 256, 2000
ORIGIN = "_computed_at"
LIGHTNING = "{}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector"
PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Numbers:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.is_evaluating = False
        self.reductions: set[Place] = set()  # a mean over the ranks is blamed on its collective
        self.reads: dict[tuple[Place, int], Read] = {}
        self.shown: set[tuple[Place, int]] = set()  # reads whose running sums start again

    @around("torch.nn:Module._call_impl")
    def call(
        self, original: Callable, module: torch.nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module._parameters and not in_backward():
            self.is_evaluating = not (torch.is_grad_enabled() and module.training)
        return original(module, *args, **kwargs)

    def on_backward(self, event: BackwardPass) -> None:
        self.is_evaluating = False

    def on_op(self, event: OpRan) -> None:
        """Notes on each small tensor its line, and whether it comes from an evaluation."""
        if self.recorder.is_stepping or in_backward():
            return
        if event.name == "_local_scalar_dense":
            self._note_read(event.inputs[0])
        if event.call and event.call.op.is_view and event.name != "lift_fresh":
            return
        results = event.inputs if event.is_collective else (*event.outputs, *event.written)
        for result in results:
            if not result.is_nested and result.numel() <= SMALL:
                known = [o for t in event.inputs if (o := storage_notes(t).get(ORIGIN))]
                place = user_line()
                is_rescaled = len(event.inputs) == 1 and event.name.startswith(("div", "mul"))
                if known and (
                    place in self.recorder.drivers
                    or (is_rescaled and known[0][0] in self.reductions)
                ):
                    place = known[-1 if event.written else 0][0]
                if event.is_collective and place not in self.recorder.drivers:
                    self.reductions.add(place)
                is_fresh = len(known) < len(event.inputs) or not known
                from_evaluation = any(flag for _, flag in known) or (
                    is_fresh and self.is_evaluating
                )
                trains = not self.is_evaluating and any(t.requires_grad for t in event.inputs)
                storage_notes(result)[ORIGIN] = place, from_evaluation and not trains

    def on_read(self, event: ValuesRead) -> None:
        if not self.recorder.is_stepping:
            self._note_read(event.tensor)

    @around("builtins:print")
    def print(self, original: Callable, /, *values: Any, **options: Any) -> None:
        for value in filter(is_plain, values):
            self._note_read(value)
        texts = [pass_on(str, value) for value in values]
        self._note_text(" ".join(texts))
        original(*texts, **options)

    @around("logging:Logger.callHandlers")
    def log(self, original: Callable, logger: Any, record: Any) -> None:
        with contextlib.suppress(TypeError, ValueError):  # logging reports a wrong format itself
            self._note_text(record.getMessage())
        original(logger, record)

    @around("tqdm.std:tqdm.write")
    def write(self, original: Callable, /, *args: Any, **kwargs: Any) -> None:
        args = args[1:] if args and hasattr(args[0], "format_meter") else args  # a bar's own call
        self._note_text(str((*args, "")[0]))
        original(*args, **kwargs)

    @around("json:dump")
    def dump(self, original: Callable, /, obj: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, *args, **kwargs)
        self._note_text(json.dumps(obj, default=str, skipkeys=True))

    @around("wandb.sdk.wandb_run:Run.log")
    def log_to_wandb(
        self, original: Callable, run: Any, /, data: dict, *args: Any, **options: Any
    ) -> None:
        for name, value in data.items():
            self._note_value(name, value)
        original(run, data, *args, **options)

    @around("torch.utils.tensorboard.writer:scalar")
    def add_scalar(
        self, original: Callable, /, name: str, tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._note_value(name, tensor)
        return original(name, tensor, *args, **kwargs)

    @around("torch.optim.lr_scheduler:ReduceLROnPlateau.step")
    def plateau(
        self, original: Callable, scheduler: Any, /, metrics: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._note_value("the scheduler's metric", metrics)
        original(scheduler, metrics, *args, **kwargs)

    @around(*(f"{LIGHTNING.format(package)}.log_eval_end_metrics" for package in PACKAGES))
    def end_evaluation(self, original: Callable, connector: Any, /, *args: Any) -> None:
        """These are the values by which Lightning's callbacks stop, and pick checkpoints."""
        original(connector, *args)
        for name, value in dict(connector._callback_metrics).items():
            self._note_value(name, value)

    def _note_read(self, tensor: Tensor) -> None:
        if not (is_plain(tensor) and tensor.numel() <= SMALL) or tensor.is_complex():
            return
        place = user_line()
        made_at, from_evaluation = storage_notes(tensor).get(ORIGIN, (place, self.is_evaluating))
        with unsimulated():
            values = tensor.detach().reshape(-1).double().tolist()
        for position, value in enumerate(values):
            key = made_at, position
            before = self.reads.get(key) if key not in self.shown else None
            total, count = (before.total + value, before.times + 1) if before else (value, 1)
            self.shown.discard(key)
            self.reads[key] = Read(value, total, count, made_at, from_evaluation)
        self.recorder.step.reads = self.reads

    def _note_value(self, name: object, value: Any) -> None:
        is_tensor = is_plain(value) and value.numel() == 1
        if is_tensor or isinstance(value, float):
            with unsimulated():
                number = float(value)
            origin = storage_notes(value).get(ORIGIN) if is_tensor else None
            read = Read(number, number, 1, *origin) if origin else None
            self._add(str(name), [Number(str(name), number, 0.0, read)])

    def _note_text(self, text: str) -> None:
        if numbers := list(_numbers_in(text := text[:LONGEST])):
            self._add(re.sub(r"\s+", "", NUMBER.sub("#", text)), numbers)

    def _add(self, template: str, numbers: list[Number]) -> None:
        step, place = self.recorder.step, user_line()
        if len(step.lines) < MOST_LINES:
            count = sum(key[:2] == (place, template) for key in step.lines)
            step.lines[place, template, count] = numbers
            step.reads, self.shown = self.reads, set(self.reads)
            step.has_evaluated |= self.is_evaluating


def _numbers_in(text: str) -> Iterator[Number]:
    """Each number with the words before it, and with its unit after a bar."""
    start, label = 0, ""
    for match in NUMBER.finditer(text):
        words = re.findall(r"[A-Za-z][\w/@.-]*", text[start : match.start()])
        label = " ".join([word for word in words if word != "tensor"][-3:]) or label
        decimals, exponent, start = match[1], match[2], match.end()
        unit = re.match(r" ?([\w/]*)(?=$|[,;|)\]]|  | [A-Za-z|])", text[start:])
        resolution = 10.0 ** min(int(exponent or 0) - len(decimals), 300) if decimals else math.inf
        yield Number(f"{label}|{unit[1] if unit else ''}", float(match[0]), resolution)
