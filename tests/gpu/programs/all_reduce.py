"""Sums a number over NCCL, with one rank on each GPU."""

import os

import torch
from torch import distributed

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl", device_id=device)
total = torch.full((1024,), 3, device=device)
distributed.all_reduce(total)
if distributed.get_rank() == 0:
    print(distributed.get_backend(), total[-1].item() // distributed.get_world_size())
distributed.destroy_process_group()
