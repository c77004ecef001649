"""Builds the objective for training: decides which layers train, and in which mode."""

from fnmatch import fnmatchcase

from torch import Tensor, nn

from ...failures import InputError
from ..config import Config
from ..training.loading.samples import Samples
from ..training.step.objective import Objective
from ..training.step.optimizers import parameters_by_phase
from .lightning_parts import trains_itself
from .parts import build_objective


def build_trainable(config: Config, samples: Samples | None = None) -> Objective:
    objective = build_objective(config, samples)
    if not config.has_first_rules and not trains_itself(config):  # which keeps Lightning's rules
        _refuse_an_ignored_training_step(objective)
        _settle_loss_layers(config, objective)
        _enter_training_mode(objective)
    return objective


def trained_parameters(objective: Objective) -> set[Tensor]:
    by_phase = parameters_by_phase(objective).values()
    return {weight for weights in by_phase for weight in weights if weight.requires_grad}


def loss_layer_parameters(objective: Objective) -> dict[str, Tensor]:
    """The weights of torch's layers inside the loss. A temperature, say, is the loss's own."""
    loss, models = objective.loss, set(objective.model.parameters())
    return {
        f"{prefix}.{name}": weight
        for prefix, layer in (
            loss.named_modules(prefix="loss") if isinstance(loss, nn.Module) else ()
        )
        if layer is not loss and _is_torchs_layer(layer)
        for name, weight in layer.named_parameters()
        if weight not in models
    }


def _is_torchs_layer(module: nn.Module) -> bool:
    """Whether it is, or extends, one of torch's classes that have weights of their own."""
    torchs = [kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.")]
    return any(hasattr(kind, "reset_parameters") for kind in torchs)


def _refuse_an_ignored_training_step(objective: Objective) -> None:
    kinds = type(objective.model).__mro__
    is_lightning = any(kind.__name__ == "LightningModule" for kind in kinds)
    owner = next((kind for kind in kinds if "training_step" in vars(kind)), None)
    is_called = "training_step" in type(objective).forward.__code__.co_names
    if is_lightning and owner and owner.__name__ != "LightningModule" and not is_called:
        raise InputError(
            f"model is a LightningModule, and {owner.__name__}.training_step would be ignored. "
            "To train with it, set loss=null and objective=null."
        )


def _settle_loss_layers(config: Config, objective: Objective) -> None:
    """A perceptual loss that trains its own network learns to give 0, so the user must choose."""
    layers = loss_layer_parameters(objective)
    if config.train_loss_layers is False and layers:
        kept, inside = set(objective.model.parameters()), set(layers.values())
        for weight in objective.loss.parameters():
            if weight not in kept and (weight in inside or weight.numel() > 1):
                weight.requires_grad_(False)
        for layer in set(objective.loss.modules()) - set(objective.model.modules()):
            layer.training = False
    if config.train_loss_layers is not None:
        return
    unasked = trained_parameters(objective) - _trained_on_purpose(objective)
    patterns = [pattern for pattern in config.param_groups or () if pattern.startswith("loss.")]
    for name, weight in layers.items():
        if weight in unasked and not any(fnmatchcase(name, pattern) for pattern in patterns):
            raise InputError(
                f"the loss has layers that would be trained, such as `{name.rpartition('.')[0]}`. "
                "To freeze them, as a perceptual loss needs, set train_loss_layers=false or call "
                "requires_grad_(False) on them. To train them, set train_loss_layers=true."
            )


def _trained_on_purpose(objective: Objective) -> set[Tensor]:
    """What `phases()` lists, other than the loss as a whole beside the model."""
    chosen: set[Tensor] = set()
    for parts in objective.phases().values():
        listed = [parts] if isinstance(parts, nn.Module | Tensor) else list(parts)
        with_model = any(part is objective.model for part in listed)
        for part in listed:
            if isinstance(part, Tensor):
                chosen.add(part)
            elif part is not None and not (with_model and part is objective.loss):
                chosen.update(part.parameters())
    return chosen


def _enter_training_mode(objective: Objective) -> None:
    """Calls `train()`, since from_pretrained leaves a network in eval mode.

    A single layer in eval mode is meant, and so is a network of which nothing trains.
    """
    trained, kept = trained_parameters(objective), []

    def visit(module: nn.Module, in_woken_network: bool) -> None:
        weights, children = list(module.parameters()), list(module.children())
        trains = not trained.isdisjoint(weights)
        is_network = bool(children) or module is objective.model
        if module.training or (trains and is_network):
            in_woken_network |= not module.training
        elif not in_woken_network or (weights and not trains and not is_network):
            kept.append(module)
        for child in children:
            visit(child, in_woken_network)

    visit(objective, False)
    objective.train()
    for module in kept:
        if module.training:
            module.eval()
