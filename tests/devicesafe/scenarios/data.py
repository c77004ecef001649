"""Each sample must go to one rank, with random numbers of its own."""

import random

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

from scenario_parts import (
    dataset,
    network,
    run_scenario,
    scenario,
    train,
)


@scenario("warning overlap")
def split_with_each_ranks_seed(rank):
    part, _ = random_split(dataset(), [16, 8])  # fault
    train(DataLoader(part, 4, sampler=DistributedSampler(part)))


@scenario("warning overlap")
def dataset_in_another_order_on_each_rank(rank):
    shuffled = TensorDataset(dataset(48).tensors[0][torch.randperm(48)])
    train(DataLoader(shuffled, 4, sampler=DistributedSampler(shuffled)))  # fault


@scenario("warning skipped_data")
def sampler_for_more_ranks_than_there_are(rank):
    data = dataset(48)
    train(DataLoader(data, 4, sampler=DistributedSampler(data, 4, rank)))  # fault


class Stream(IterableDataset):
    def __iter__(self):
        return iter([(row,) for row in dataset().tensors[0][dist.get_rank() :: 2]])


@scenario("warning overlap")
def stream_that_each_worker_repeats(rank):
    train(DataLoader(Stream(), 4, num_workers=2))  # fault


@scenario("warning overlap")
def same_batches_without_a_loader(rank):
    model = DistributedDataParallel(network())
    for batch in dataset().tensors[0].split(4):
        model(batch.cuda()).sum().backward()  # fault


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + random.random(),)


@scenario("warning same_noise")
def augmentation_from_one_seed(rank):
    random.seed(0)
    data = Jittered(*dataset().tensors)
    train(DataLoader(data, 4, sampler=DistributedSampler(data)))  # fault


@scenario()
def training_set_that_is_padded_and_not_shuffled(rank):
    data = dataset(25)
    train(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)), epochs=2)


@scenario()
def each_rank_slices_one_global_batch(rank):
    model = DistributedDataParallel(network())
    for (batch,) in DataLoader(dataset(48), 8):
        model(batch[rank::2].cuda()).sum().backward()


def count_hits(loader, top):
    model, hits = network(), torch.zeros((), device="cuda")
    with torch.no_grad():
        for (batch,) in loader:
            hits += model(batch.cuda()).expand(-1, 3).t()[:top].sum()
    dist.all_reduce(hits)


@scenario("warning padding")
def padding_beside_a_slice_that_does_not_remove_it(rank):
    data = dataset(5)
    sampler = DistributedSampler(data, shuffle=False)  # fault
    count_hits(DataLoader(data, 2, sampler=sampler), top=1)


@scenario("warning overlap")
def sampler_with_a_seed_for_each_rank(rank):
    data = dataset()
    train(DataLoader(data, 4, sampler=DistributedSampler(data, seed=rank)))  # fault


class Keys:
    """A dataset with string keys, and a sampler of them whose length must not be asked for."""

    def __getitem__(self, key):
        return (torch.full((4,), float(ord(key))),)

    def __iter__(self):
        return iter(range(dist.get_rank(), 8, 2))

    def __len__(self):
        raise AssertionError


@scenario()
def string_keys_and_a_sampler_without_a_length(rank):
    train(DataLoader(Subset(Keys(), list("abcdefgh")), 2, sampler=Keys()))


if __name__ == "__main__":
    run_scenario(globals())
