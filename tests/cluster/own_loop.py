"""A user's own script, which saves when it is told to stop. Its arguments are TP and the steps."""

import sys

import torch
from torch.utils.data import DataLoader

import layers
import parallel_state as ps

tp, steps = map(int, sys.argv[1:])
launch = ps.init_distributed()
ps.initialize_model_parallel(tp)
ps.manual_seed(0)
gpt = layers.GPT(32, 16, 2, 2, dropout=0.1, params_dtype=torch.float64)
model = layers.data_parallel(gpt)
optimizer = torch.optim.AdamW(model.parameters())
pipeline = layers.Pipeline(model, lambda y, target: gpt.loss(y, target).sum() / 32, microbatches=1)
checkpoints = layers.Checkpoints("run")
latest = checkpoints.load_latest(model, optimizer)
done = latest.step if latest else 0

dataset = torch.randint(32, (10, 9), generator=torch.Generator().manual_seed(0))
sampler = ps.GlobalBatchSampler(len(dataset), 4, first_step=done)
loader = DataLoader(
    dataset,
    batch_sampler=sampler,
    num_workers=1,
    worker_init_fn=ps.ignore_stop_signals,
    multiprocessing_context="fork",
)
batches = iter(loader)  # it lives until Python ends, which must still end its worker
for step, tokens in zip(range(done + 1, steps + 1), batches, strict=False):
    loss = pipeline.step([tokens.T[:-1]], [tokens.T[1:]], step=step)
    optimizer.step()
    optimizer.zero_grad()
    if launch.rank == 0:
        with open("log", "a") as log:
            print(loss.item(), file=log)
    if ps.stop_requested():
        checkpoints.save(step, model, optimizer)
        break
