"""The PyTorch side of the comparison, one process for each rank.

usage: torch_baseline.py RANK SIZE PORT. For each line `OPERATION TENSORS COUNT CALLS` on standard
input it runs that loop, and prints `seconds` and the time that it took.
"""

import sys
import time

import torch
import torch.distributed as dist


def run(operation: str, tensors: int, count: int, calls: int) -> float:
    sources = [torch.zeros(count, device="cuda") for _ in range(tensors)]
    gathered = torch.zeros(count * dist.get_world_size(), device="cuda")
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    if operation == "all_gather":
        for _ in range(calls):
            dist.all_gather_into_tensor(gathered, sources[0])
    else:
        for source in sources * calls:
            dist.all_reduce(source)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    rank, size, port = map(int, sys.argv[1:])
    address = f"tcp://127.0.0.1:{port}"
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", address, rank=rank, world_size=size, device_id=device)
    for line in sys.stdin:
        operation, *numbers = line.split()
        print("seconds", run(operation, *map(int, numbers)), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
