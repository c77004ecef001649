"""Memory must not grow with the steps."""

import torch
from torch.utils.data import (
    DataLoader,
)

from scenario_parts import (
    dataset,
    network,
    ones,
    run_scenario,
    scenario,
)


@scenario("warning memory_growth", ranks=1)
def total_that_keeps_every_graph(rank):
    model, total = network(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(8):
        loss = model(ones(5, 4)).sum()
        loss.backward()
        optimizer.step()
        total += loss  # fault


@scenario("warning memory_growth", ranks=1)
def evaluation_that_keeps_every_graph(rank):
    model, total = network().eval(), 0
    for (batch,) in DataLoader(dataset(48), 6):
        total += model(batch.cuda()).mean()  # fault


@scenario(ranks=1)
def evaluation_that_keeps_its_predictions(rank):
    model = network().eval()
    with torch.no_grad():
        torch.cat([model(batch.cuda()) for (batch,) in DataLoader(dataset(48), 6)])


@scenario(ranks=1)
def detached_losses_and_predictions_kept_for_an_epoch(rank):
    model, losses = network(), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        predictions = []
        for _ in range(8):
            predictions.append((prediction := model(ones(5, 4))).detach())
            losses.append((loss := prediction.sum()).detach())
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    run_scenario(globals())
