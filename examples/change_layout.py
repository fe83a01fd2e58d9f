"""A job that changes its layout in mid-run, with no checkpoint, and keeps its curve.

    torchrun --standalone --nproc-per-node 2 -m examples.change_layout

It goes from tensor parallelism to a pipeline, and then to FSDP2. One process prints the same.
"""

import torch
import torch.distributed as dist

import layers
import parallel_state as ps

VOCAB, LENGTH, SAMPLES, STEPS_OF_A_LAYOUT = 32, 16, 16, 4


class Run:
    """A model on one layout, with its optimiser."""

    def __init__(self, layout: ps.Layout, device: torch.device) -> None:
        self.context = ps.create_context(layout)
        self.device = device
        with ps.use(self.context):
            gpt = layers.GPT(VOCAB, 32, 4, 4, dropout=0.1, device=device)
            self.model = layers.data_parallel(gpt, fsdp=layout.dp > 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.pipeline = layers.Pipeline(
            self.model,
            lambda logits, target: gpt.loss(logits, target).sum() / (LENGTH * SAMPLES),
            microbatches=layout.pp,
        )

    def train(self, step: int) -> float:
        """Take one step on sequences that count upwards, and return its loss."""
        layout = self.context.layout
        count = SAMPLES // layout.dp
        first = count * layout.index(self.context.rank, "dp")
        starts = step * SAMPLES + torch.arange(first, first + count)
        tokens = ((torch.arange(LENGTH + 1)[:, None] + starts) % VOCAB).to(self.device)
        inputs = tokens[:-1].chunk(layout.pp, dim=1)
        targets = tokens[1:].chunk(layout.pp, dim=1)
        loss = self.pipeline.step(inputs, targets, step=step, first_sample=first)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def move_to(self, layout: ps.Layout) -> "Run":
        """This run on another layout. Both are in memory until the caller drops this one."""
        new = Run(layout, self.device)
        layers.reshard(
            self.model, new.model, source_optimizer=self.optimizer, target_optimizer=new.optimizer
        )
        self.context.destroy()
        return new


def main() -> None:
    launch = ps.init_distributed()
    ranks = dist.get_world_size()
    ps.manual_seed(0)
    run = Run(ps.Layout(ranks, tp=ranks), torch.device(launch.device or "cpu"))
    changes = {
        STEPS_OF_A_LAYOUT: ps.Layout(ranks, pp=ranks),
        2 * STEPS_OF_A_LAYOUT: ps.Layout(ranks),
    }
    for step in range(3 * STEPS_OF_A_LAYOUT):
        if step in changes:
            run = run.move_to(changes[step])
        loss = run.train(step)
        if launch.rank == 0:
            layout = run.context.layout
            print(f"step {step:2}  TP {layout.tp} PP {layout.pp} DP {layout.dp}  loss {loss:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
