"""One step of data-parallel training, set up by the variables alone. Gloo, since NCCL refuses ranks that share a GPU."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).cuda())
model(torch.full((1, 1), float(rank), device="cuda")).sum().backward()
if model.module.weight.grad.item() == (ranks - 1) / 2:
    print(f"rank {rank} of {ranks} has the mean gradient")
dist.destroy_process_group()
