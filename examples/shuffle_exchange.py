"""Fit a small network on every rank, averaging in pairs that change at every step.

allsum run -n 4 -- python examples/shuffle_exchange.py
"""

import torch
import torch.distributed as dist
from torch import nn

import allsum

STEPS = 200


def loss_on_sample(model: nn.Module, count: int) -> torch.Tensor:
    x = torch.randn(count, 2)
    return nn.functional.mse_loss(model(x), x.prod(1, keepdim=True))


dist.init_process_group("allsum")
torch.manual_seed(dist.get_rank())  # Each rank draws other data.
model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
optimizer = allsum.torch.ShuffleExchange(optimizer, group_size=2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(STEPS):
    optimizer.zero_grad()
    loss_on_sample(model, 16).backward()
    optimizer.step()
    scheduler.step()
    if step % 50 == 0:
        distance = optimizer.distance()  # Every rank calls it.
        if dist.get_rank() == 0:
            print(f"step {step}: replicas are {distance:.2%} apart")

optimizer.synchronize()
if dist.get_rank() == 0:
    print(f"loss of the common model: {loss_on_sample(model, 1000):.4f}")
dist.destroy_process_group()
