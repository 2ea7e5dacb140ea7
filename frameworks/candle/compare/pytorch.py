"""Trains the GPT of a folder that the example `gpt` has filled, with PyTorch's DDP.

usage: gpucomm run -n RANKS -- python3 pytorch.py FOLDER

It prints its steps a second, and fails unless every run that `gpt` has recorded there stays within
0.1% of its own loss at every step.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

BATCH = 24
LEARNING_RATE = 2e-3
MAX_NORM = 1.0
TOLERANCE = 1e-3
WARM_UP_STEPS = 5


def read_safetensors(path: Path) -> dict[str, Tensor]:
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, info in json.loads(data[8:start]).items():
        begin, end = info["data_offsets"]
        dtype = {"F32": torch.float32, "I64": torch.int64}[info["dtype"]]
        flat = torch.frombuffer(data[start + begin : start + end], dtype=dtype)
        tensors[name] = flat.reshape(info["shape"])
    return tensors


class Gpt(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.config = json.loads((folder / "config.json").read_text())
        tensors = read_safetensors(folder / "model.safetensors")
        self.tensors = torch.nn.ParameterDict({k.replace(".", "/"): v for k, v in tensors.items()})

    def layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.tensors[f"{name}/weight"], self.tensors[f"{name}/bias"]

    def norm(self, name: str, x: Tensor) -> Tensor:
        epsilon = self.config["layer_norm_epsilon"]
        return functional.layer_norm(x, x.shape[-1:], *self.layer(name), epsilon)

    def linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.layer(name)
        return functional.linear(x, weight.T, bias)

    def forward(self, tokens: Tensor) -> Tensor:
        embedding = self.tensors["wte/weight"]
        x = functional.embedding(tokens[:, :-1], embedding) + self.tensors["wpe/weight"]
        for at in range(self.config["n_layer"]):
            qkv = self.linear(f"h/{at}/attn/c_attn", self.norm(f"h/{at}/ln_1", x))
            heads = qkv.unflatten(2, (3, self.config["n_head"], -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.linear(f"h/{at}/attn/c_proj", mixed.transpose(1, 2).flatten(2))
            hidden = self.linear(f"h/{at}/mlp/c_fc", self.norm(f"h/{at}/ln_2", x))
            x = x + self.linear(f"h/{at}/mlp/c_proj", functional.gelu(hidden, approximate="tanh"))
        logits = functional.linear(self.norm("ln_f", x), embedding)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(folder: Path, device: torch.device) -> tuple[Tensor, float]:
    """Gives the loss of each step, and the steps a second."""
    model = torch.nn.parallel.DistributedDataParallel(
        Gpt(folder).to(device), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    tokens = read_safetensors(folder / "data.safetensors")["tokens"].to(device)
    losses: list[Tensor] = []
    start = 0.0
    for step, batch in enumerate(tokens.split(BATCH)):
        if step == WARM_UP_STEPS:
            losses[-1].item()
            start = time.perf_counter()
        loss = model(batch.chunk(dist.get_world_size())[dist.get_rank()])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        losses.append(loss.detach())
    total = torch.stack(losses)
    dist.all_reduce(total)
    means = total.cpu() / dist.get_world_size()
    return means, (len(losses) - WARM_UP_STEPS) / (time.perf_counter() - start)


def judge(folder: Path, expected: Tensor) -> None:
    gaps = []
    for path in sorted(folder.glob("losses-*.json")):
        gaps.append((torch.tensor(json.loads(path.read_text())) / expected - 1).abs().max().item())
        print(f"{path.stem}: at most {gaps[-1]:.1e} from PyTorch's loss in {len(expected)} steps")
    if not gaps or not all(gap <= TOLERANCE for gap in gaps):
        sys.exit("a run is too far from PyTorch's, or `gpt` has recorded none")
    print("PASSED")


def main() -> None:
    folder = Path(sys.argv[1])
    rank, ranks = int(os.environ["GPUCOMM_RANK"]), int(os.environ["GPUCOMM_SIZE"])
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = (folder / f"store-{os.getppid()}").resolve().as_uri()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store, rank=rank, world_size=ranks)
    losses, speed = train(folder, device)
    dist.destroy_process_group()
    if rank == 0:
        print(f"PyTorch's DDP on {ranks} ranks ({device.type}): {speed:.1f} steps a second")
        judge(folder, losses)


if __name__ == "__main__":
    main()
