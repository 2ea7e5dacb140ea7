"""PyTorch's all-reduces over symmetric memory, replayed from a graph, one process for each rank.

usage: torch_symmetric.py RANK SIZE PORT. For each line `KERNEL 1 COUNT CALLS` on standard input it
replays that many calls, and prints `seconds` and the time that they took.
"""

import functools
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric


@functools.cache
def capture(kernel: str, count: int, calls: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    group = dist.distributed_c10d._get_default_group().group_name
    values = symmetric.empty(count, device="cuda:0")
    values.zero_()
    symmetric.rendezvous(values, group)
    kernels = torch.ops.symm_mem
    reduce = kernels.one_shot_all_reduce if kernel == "one_shot" else kernels.two_shot_all_reduce_
    reduce(values, "sum", group)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            reduce(values, "sum", group)
    return graph, values


def main() -> None:
    rank, size, port = map(int, sys.argv[1:])
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(0)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    for line in sys.stdin:
        kernel, _, count, calls = line.split()
        graph, _values = capture(kernel, int(count), int(calls))
        dist.barrier()
        # The first replay lines the ranks up, and hides the launch of the second.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in start, end:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        print("seconds", start.elapsed_time(end) / 1e3, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
