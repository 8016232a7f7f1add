import importlib
import os

import pytest
import torch
import torch.distributed as dist


@pytest.mark.simulated(ranks=2)
def test_collectives_between_processes():
    importlib.import_module("habana_frameworks.torch")
    dist.init_process_group("hccl")
    rank = dist.get_rank()
    assert (torch.hpu.current_device(), os.environ["HLS_MODULE_ID"]) == (0, str(rank))

    def mine():
        return torch.tensor([1.0, 2.0], device="hpu") + 10 * rank

    def empty(size):
        return torch.zeros(size, device="hpu")

    dist.all_reduce(summed := mine())
    dist.all_reduce(largest := mine(), dist.ReduceOp.MAX)
    dist.broadcast(first := mine(), 0)
    dist.all_gather(parts := [empty(2), empty(2)], mine())
    dist.all_gather_into_tensor(joined := empty(4), mine())
    dist.reduce_scatter_tensor(share := empty(1), mine())
    dist.all_to_all_single(traded := empty(2), mine())
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    dist.all_reduce(count := torch.tensor([2**24 * rank + 1], device="hpu"))
    (dist.recv if rank else dist.send)(passed := mine(), 1 - rank)
    assert (summed.tolist(), largest.tolist()) == ([12, 14], [11, 12])
    assert first.tolist() == passed.tolist() == [1, 2]
    assert torch.cat(parts).tolist() == joined.tolist() == [1, 2, 11, 12]
    assert (share.tolist(), traded.tolist()) == ([12 + 2 * rank], [1 + rank, 11 + rank])
    assert objects == [{"rank": 0}, {"rank": 1}]
    assert count.item() == 2**24, "integers travel as fp32"

    with pytest.raises(RuntimeError, match="AVG"):
        dist.all_reduce(mine(), dist.ReduceOp.AVG)
    with pytest.raises(RuntimeError, match="hpu tensors"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(TypeError, match="group_desc"):
        dist.new_group([0, 1], group_desc="newer than the SDK")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.simulated(
    env={
        "OMPI_COMM_WORLD_SIZE": "4",
        "OMPI_COMM_WORLD_RANK": "3",
        "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    }
)
def test_the_load_copies_open_mpis_variables():
    os.environ["HABANA_VISIBLE_MODULES"] = "4,6"
    importlib.import_module("habana_frameworks.torch")
    names = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "HLS_MODULE_ID")
    assert [os.environ[name] for name in names] == ["4", "3", "1", "6"]
