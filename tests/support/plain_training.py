"""The recipes as plain PyTorch loops over whole batches: what the engine must equal."""

import torch
from torch.utils.data import default_collate

from demo import load_config
from devicesafe.engine.building.datasets import build_dataset
from devicesafe.engine.building.parts import build_objective
from devicesafe.engine.training.devices.layout import Layout
from devicesafe.engine.training.loading.batches import TrainingPlans
from recipes import Pad, settings


def optimizers_of(name, objective):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)

    if name == "gan":
        critic = torch.optim.SGD(objective.critic.parameters(), lr=0.2)
        return {"critic": critic, "main": sgd(objective.model.parameters())}
    if name == "groups":
        first, last = objective.model[0], objective.model[3]
        biases = {"params": [first.bias, last.bias], "lr": 0.01, "weight_decay": 0}
        return {"main": sgd([{"params": first.weight, "lr": 0.2}, {"params": last.weight}, biases])}
    return {"main": sgd(objective.parameters())}


def train_plainly(name):
    """Returns the weights and the validation loss. It borrows only the start and the order."""
    config = load_config("configs/default.yaml", settings(name))
    objective, train_set = build_objective(config), build_dataset(config, "train")
    collate = Pad() if config.data.collate else default_collate
    optimizers = optimizers_of(name, objective)
    for plan in TrainingPlans(config, Layout("single", "cpu", 1, 1), 41, range(14)):
        input, target = collate([train_set[index] for index in plan.indices])
        for phase, optimizer in optimizers.items():
            optimizer.zero_grad()
            total(objective(input, target, phase)).backward()
            optimizer.step()

    val_set = build_dataset(config, "val")
    batches = [range(8), range(8, 11)] if "contrastive" in name else [range(11)]
    loss = 0.0
    for indices in batches:
        input, target = collate([val_set[index] for index in indices])
        loss += total(objective.eval()(input, target, "main")).item() * len(indices) / 11
    return objective.state_dict(), loss


def total(output):
    loss, _ = output
    return loss["loss"] if isinstance(loss, dict) else loss
