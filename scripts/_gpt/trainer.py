"""The reference GPT on one rank of a layout: its data, its passes and its optimiser."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

import fp8
import layers
import parallel_state as ps
from layers._training import check_microbatches
from parallel_state._sharding import local

from .._flags import settle_expert_flags
from .data import VOCAB_SIZE, Text

_RECIPES: dict[str, fp8.Recipe | None] = {
    "off": None,
    "delayed": fp8.DelayedScaling(amax_history_len=16),
    "current": fp8.Float8CurrentScaling(),
    "block": fp8.Float8BlockScaling(),
    "mxfp8": fp8.MXFP8BlockScaling(),
}
_BALANCING = {"aux": {"aux_loss_coeff": 0.01}, "bias": {"bias_update_rate": 0.001}, "none": {}}
_WARM_UP_STEPS = 10
_MAX_GRAD_NORM = 1.0

Microbatches = tuple[torch.Tensor, ...]


def dtype_of(flags: argparse.Namespace, device: torch.device) -> str:
    return flags.dtype or ("bf16" if device.type == "cuda" else "fp32")


def micro_batch_size(flags: argparse.Namespace, layout: ps.Layout) -> int:
    """--micro-batch, or else the largest size that gives each pipeline stage a microbatch."""
    if flags.batch % (layout.dp * (flags.micro_batch or 1)):
        divisor = f"dp={layout.dp}"
        if flags.micro_batch:
            divisor += f" x --micro-batch {flags.micro_batch}"
        raise ps.LayoutError(
            f"--batch {flags.batch} is not divisible by {divisor}. Make it a multiple."
        )
    samples = flags.batch // layout.dp
    chunks = layout.vpp or 1
    stride = layout.pp if chunks > 1 else 1  # an interleaved schedule needs a multiple of pp
    counts = (count for count in range(layout.pp, samples, stride) if samples % count == 0)
    size = flags.micro_batch or samples // next(counts, samples)
    check_microbatches(samples // size, layout.pp, chunks)
    return size


class Trainer:
    """One rank's model and optimisers. Data, dropout and rate depend only on the step's number."""

    def __init__(
        self,
        flags: argparse.Namespace,
        text: Text,
        context: ps.ParallelContext,
        device: torch.device,
    ) -> None:
        settle_expert_flags(flags)
        self._text = text
        self._context = context
        self._device = device
        layout = context.layout
        self.micro_batch = micro_batch_size(flags, layout)
        self._samples = flags.batch // layout.dp
        self._first_sample = layout.index(context.rank, "dp") * self._samples
        self.dtype = dtype_of(flags, device)

        ps.manual_seed(flags.seed)
        chunks = build_chunks(flags, context, device)
        self.model = [layers.data_parallel(chunk, fsdp=flags.fsdp) for chunk in chunks]
        self.recipe = _RECIPES[flags.fp8]
        self.manager = fp8.Fp8Manager(self.model, self.recipe) if flags.fp8 == "delayed" else None
        self.balancer = None if flags.experts is None else layers.Balancer(self.model)

        tokens = self._tokens = flags.batch * flags.seq_len
        positions = flags.seq_len // (layout.cp * (layout.tp if flags.sequence_parallel else 1))
        self._pipeline = layers.Pipeline(
            self.model,
            lambda logits, target: chunks[-1].loss(logits, target).sum() / tokens,
            microbatches=self._samples // self.micro_batch,
            schedule=flags.schedule,
            activation_shape=(positions, self.micro_batch, flags.hidden),
            deferred=True,
            cache_weights=self._samples > self.micro_batch,
        )
        self.local_parameters = sum(
            local(p).numel() for chunk in chunks for p in chunk.parameters()
        )
        self.optimizers = _build_optimizers(flags.optimizer, chunks)
        self.backend = str(next(iter(chunks[0].layers.values())).backend)

    def compute_gradients(self, step: int) -> torch.Tensor:
        """Run that step's batch forward and backward, and return its loss."""
        batch = self._batch_of(self._text.samples(step, self._first_sample, self._samples))
        balancing = nullcontext() if self.balancer is None else self.balancer.step(self._tokens)
        with self._precision(), balancing:
            return self._pipeline.step(*batch, step=step, first_sample=self._first_sample)

    def loss_on_batch(self, step: int) -> float:
        """The loss on that step's batch, without dropout and without changing any state."""
        return self._evaluate(self._text.samples(step, self._first_sample, self._samples))

    def held_out_loss(self) -> float:
        return self._evaluate(self._text.held_out_samples(self._first_sample, self._samples))

    def train(self, step: int, peak_rate: float) -> tuple[float, float]:
        """Take a step, and return its loss and its gradient norm before clipping."""
        loss = self.compute_gradients(step)
        norm = layers.clip_grad_norm_(self.model, _MAX_GRAD_NORM)
        if self.manager is not None:
            self.manager.update()
        if norm.isfinite():  # an overflow on any rank reaches the norm, which all stages share
            warm_up = step / _WARM_UP_STEPS
            decay = (_WARM_UP_STEPS / step) ** 0.5
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = peak_rate * min(warm_up, decay)
                optimizer.step()
            if self.balancer is not None:
                self.balancer.update()
        self.zero_grad()
        return loss.item(), norm.item()

    def expert_loads(self) -> list[list[int]]:
        """For each layer, the tokens that each expert got in the last step."""
        report = {} if self.balancer is None else self.balancer.report()
        by_layer = sorted(report, key=lambda name: int(name.split(".")[1]))
        return [report[name].load.tolist() for name in by_layer]

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _evaluate(self, samples: torch.Tensor) -> float:
        with self._precision():
            return self._pipeline.evaluate(*self._batch_of(samples)).item()

    @contextmanager
    def _precision(self) -> Iterator[None]:
        with (
            torch.autocast(self._device.type, torch.bfloat16, enabled=self.dtype == "bf16"),
            fp8.autocast(self.recipe is not None, recipe=self.recipe),
        ):
            yield

    def _batch_of(self, samples: torch.Tensor) -> tuple[Microbatches, Microbatches]:
        """This rank's inputs and targets."""
        samples = samples.to(self._device)
        return self._microbatches_of(samples[:-1]), self._microbatches_of(samples[1:])

    def _microbatches_of(self, tokens: torch.Tensor) -> Microbatches:
        return layers.split_sequence(tokens, context=self._context).split(self.micro_batch, dim=1)


def _build_optimizers(name: str, chunks: list[layers.GPT]) -> list[torch.optim.Optimizer]:
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    in_layers = [pair for chunk in chunks for pair in chunk.layers.named_parameters()]
    matrices = [
        p for path, p in in_layers if name == "muon" and p.dim() > 1 and "router" not in path
    ]
    taken = set(matrices)
    decayed = [p for p in parameters if p.dim() > 1 and p not in taken]
    plain = [p for p in parameters if p.dim() <= 1]
    adamw = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.1}, {"params": plain, "weight_decay": 0.0}],
        betas=(0.9, 0.95),
        foreach=True,
    )
    if name == "adamw":
        return [adamw]
    # Muon's updates are scaled to the size of AdamW's, so that one learning rate suits both.
    muon = layers.WholeTensorOptimizer(
        chunks, torch.optim.Muon, matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    return [muon, adamw]


def build_chunks(
    flags: argparse.Namespace, context: ps.ParallelContext, device: torch.device
) -> list[layers.GPT]:
    """This rank's chunks of the reference GPT: one for each virtual pipeline stage."""
    moe = None
    if flags.experts is not None:
        moe = {"num_experts": flags.experts, "top_k": flags.top_k, **_BALANCING[flags.balance]}
    return [
        layers.GPT(
            VOCAB_SIZE,
            flags.hidden,
            flags.layers,
            flags.heads,
            dropout=flags.dropout,
            sequence_parallel=flags.sequence_parallel,
            tp_comm_overlap=flags.tp_comm_overlap,
            recompute=flags.recompute,
            window_size=None if flags.window is None else (flags.window - 1, 0),
            cp_comm_type=flags.cp_comm,
            moe=moe,
            vp_stage=chunk,
            context=context,
            device=device,
            backend=flags.backend,
        )
        for chunk in range(context.layout.vpp or 1)
    ]
