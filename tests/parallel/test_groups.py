import pytest
import torch
import torch.distributed as dist

from optimum_gaudi_ext import GaudiError, GaudiTrainingArguments
from optimum_gaudi_ext.parallel.groups import current_groups, group_layout


def test_sequence_groups_are_neighbours_and_data_groups_cross_them():
    assert group_layout(6, 3) == ([[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]])
    with pytest.raises(GaudiError, match="4 does not divide the number of processes, 6"):
        group_layout(6, 4)


@pytest.mark.parametrize("world_size", [8, 64, 1024])
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_each_sequence_group_stays_inside_one_server(world_size, size):
    sequence, data = group_layout(world_size, size, ranks_per_server=8)
    assert all(len(ranks) == size and len({rank // 8 for rank in ranks}) == 1 for ranks in sequence)
    assert [list(ranks) for ranks in zip(*data, strict=True)] == sequence
    assert sorted(rank for ranks in sequence for rank in ranks) == list(range(world_size))


def test_a_group_that_would_span_servers_is_refused():
    with pytest.raises(GaudiError, match="8 processes of one server"):
        group_layout(64, 16, ranks_per_server=8)


def check_two_by_two(backend, **flags):
    args = GaudiTrainingArguments("out", context_parallel_size=2, **flags)
    groups, rank = current_groups(), args.process_index
    assert dist.get_backend() == backend
    for group, sums in ((groups.sequence, [3, 3, 12, 12]), (groups.data, [5, 10, 5, 10])):
        bits = torch.tensor([2.0**rank], device=args.device)
        dist.all_reduce(bits, group=group)
        assert bits.item() == sums[rank]

    GaudiTrainingArguments("out", context_parallel_size=2, **flags)
    assert current_groups() is groups
    for size, message in ((4, "groups for size 2"), (1, "groups for size 2"), (3, "not divide")):
        with pytest.raises(GaudiError, match=message):
            GaudiTrainingArguments("out", context_parallel_size=size, **flags)
    dist.barrier()
    return args


@pytest.mark.without_sdk(ranks=4)
def test_groups_on_the_cpu():
    assert check_two_by_two("gloo", use_cpu=True).device.type == "cpu"


@pytest.mark.hpu(ranks=4)
def test_groups_on_hccl():
    args = check_two_by_two("hccl", use_lazy_mode=True)
    assert (str(args.device), args.n_gpu, args.world_size) == ("hpu:0", 1, 4)


@pytest.mark.without_sdk(ranks=2)
def test_ranks_that_fall_back_to_the_cpu_still_work_together():
    import warnings

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        args = GaudiTrainingArguments("out", use_habana=True, ddp_backend="hccl")
    assert (args.world_size, dist.get_backend()) == (2, "gloo")
    assert sum("not installed" in str(w.message) for w in heard) == (args.process_index == 0)
    dist.barrier()
