"""Scripts for `verify`, as `programs.py PROGRAM [FAULT]`. With no fault, each is right."""

import copy
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps

STEPS = range(1, 6)
VOCAB, LENGTH, SAMPLES = 16, 8, 4


def start(**sizes):
    ps.allow(*ps._allow.CHECKS)
    ps.init_distributed("gloo")
    ps.initialize_model_parallel(**sizes)
    ps.manual_seed(0)


def draw(step, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(step))


def tokens(step):
    return (draw(step, LENGTH + 1, SAMPLES) * 100).long() % VOCAB


def own_samples(x, dim):
    return x.chunk(ps.get_data_parallel_world_size(), dim)[ps.get_data_parallel_rank()]


def step_all(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def context_parallel(fault):
    start(context_parallel_size=2)
    train_under_cp(fault)


def train_under_cp(fault):
    gpt = layers.GPT(VOCAB, 16, 1, 2)
    model = layers.data_parallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters())
    split = (lambda x: x) if fault == "unsplit" else layers.split_sequence
    for step in STEPS:
        losses = gpt.loss(model(split(tokens(step)[:-1])), split(tokens(step)[1:]))
        (losses.mean() if fault == "mean" else losses.sum() / (LENGTH * SAMPLES)).backward()
        step_all(optimizer)


def tensor_parallel(fault):
    """Its `Layout` is one that a single process could not even build."""
    ps.allow(*ps._allow.CHECKS)
    ps.init_distributed("gloo")
    with ps.use(ps.create_context(ps.Layout(dist.get_world_size(), tp=2), ranks=[0, 1])):
        ps.manual_seed(0)
        model = nn.Sequential(
            layers.Linear(8, 16, parallel_mode="column"),
            nn.Dropout(0.5) if fault == "dropout" else layers.Dropout(0.5, split_features=True),
            layers.Linear(16, 8, parallel_mode="row"),
        )
        matrices = [p for p in model.parameters() if p.dim() == 2]
        muon = layers.WholeTensorOptimizer(model, torch.optim.Muon, matrices)
        if fault == "muon":
            muon = torch.optim.Muon(matrices)
        biases = [p for p in model.parameters() if p.dim() == 1]
        adam = torch.optim.Adam(biases[:1] if fault == "stale" and dist.get_rank() else biases)
        for step in STEPS:
            with ps.rng.batch(step, 0):
                model(draw(step, LENGTH, SAMPLES, 8)).square().mean().backward()
            step_all(muon, adam)


def data_parallel(fault):
    """Clipping gives the gradients of a wrong divisor the right size."""
    start()
    model = layers.data_parallel(layers.Linear(8, 8), fsdp=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in STEPS:
        x = own_samples(draw(step, SAMPLES, 8), 0)
        ((model(x) - x).square().sum() / (len(x) if fault == "count" else SAMPLES)).backward()
        assert layers.clip_grad_norm_(model, 0.01) > 0.01
        step_all(optimizer)


def train_stages(chunks, optimizers):
    def loss_of(output, target):
        return (output - target).square().sum() / SAMPLES

    pipeline = layers.Pipeline(chunks, loss_of, microbatches=2)
    for step in STEPS:
        x = draw(step, SAMPLES, 8).chunk(2)
        pipeline.step(x, x)
        step_all(*optimizers)


def own_blocks(blocks, chunk=0):
    stages = ps.get_pipeline_model_parallel_world_size()
    each = len(blocks) // stages // (ps.current().layout.vpp or 1)
    first = (chunk * stages + ps.get_pipeline_model_parallel_rank()) * each
    return blocks[first : first + each]


def block():
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh())


def stages(fault):
    """Each stage numbers its blocks from 0."""
    start(pipeline_model_parallel_size=2)
    if fault == "init":
        model = nn.Sequential(*(block() for _ in own_blocks(range(4))))
    else:
        model = nn.Sequential(*own_blocks([block() for _ in range(4)]))
    train_stages(model, [torch.optim.AdamW(model.parameters())])


def virtual_stages(_fault):
    """The blocks start as copies, and each chunk has an optimiser."""
    start(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)
    first = block()
    blocks = [copy.deepcopy(first) for _ in range(4)]
    chunks = [nn.Sequential(*own_blocks(blocks, n)) for n in range(ps.current().layout.vpp or 1)]
    train_stages(chunks, [torch.optim.AdamW(chunk.parameters()) for chunk in chunks])


def resting_stage(fault):
    start(pipeline_model_parallel_size=2)
    whole = nn.Sequential(block().requires_grad_(fault == "trainable"), block())
    model = own_blocks(whole)
    has_optimizer = ps.is_pipeline_last_stage()
    train_stages(model, [torch.optim.AdamW(model.parameters())] if has_optimizer else [])


def batch_per_replica(_fault):
    start(tensor_model_parallel_size=2)
    gpt = layers.GPT(VOCAB, 16, 1, 2)
    model = layers.data_parallel(gpt, param_dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in STEPS:
        own = tokens(10 * step + ps.get_data_parallel_rank())
        gpt.loss(model(own[:-1]), own[1:]).mean().backward()
        step_all(optimizer)


def masters(fault):
    """Weights in bf16, whose gradients add up in `main_grad`, and an optimiser of fp32 copies."""
    start(tensor_model_parallel_size=2)
    options = {"params_dtype": torch.bfloat16, "fuse_wgrad_accumulation": True}
    model = nn.Sequential(
        layers.Linear(8, 16, parallel_mode="column", **options),
        layers.Linear(16, 8, parallel_mode="row", **options),
    )
    copies = {p: p.detach().float().requires_grad_() for p in model.parameters()}
    optimizer = torch.optim.AdamW(copies.values())
    for step in STEPS:
        for layer in model:
            layer.weight.main_grad = torch.zeros(layer.weight.shape)
        x = draw(step, SAMPLES, 8).bfloat16()
        (model(x) - x).square().mean().backward()
        for parameter, master in copies.items():
            master.grad = getattr(parameter, "main_grad", parameter.grad).float()
            if fault == "halved":
                master.grad /= ps.get_tensor_model_parallel_world_size()
        step_all(optimizer)
        model.zero_grad()
        for parameter, master in copies.items():
            parameter.data.copy_(master)


def plain_torch(fault):
    """Nothing of ours and no seed: two models with the same paths, and a tensor in no module."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first, second = (nn.parallel.DistributedDataParallel(block()) for _ in range(2))
    if fault == "unwrapped":
        second = second.module
    gain = torch.ones(8, requires_grad=True)
    zero = ZeroRedundancyOptimizer(first.parameters(), torch.optim.AdamW)
    fused = torch.optim.AdamW(second.parameters(), fused=True)
    of_gain = torch.optim.SGD([gain], lr=0.1 * (ranks if fault == "rate" else 1))
    scaler = torch.amp.GradScaler("cpu")
    for step in STEPS:
        data = torch.randn(SAMPLES, 8) + torch.tensor(np.random.rand(8)).float() + random.random()
        x = data.chunk(ranks)[rank]
        overflow = torch.inf if step == 2 else 1
        scaler.scale(torch.compile(second)(first(x)).square().mean() * overflow).backward()
        for optimizer in (zero, fused):
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        if step != 2:
            of_gain.zero_grad()
            of_gain.step(lambda data=data: (gain * data).square().mean().backward())


def sums_in_its_step(fault):
    class Summing(torch.optim.AdamW):
        def step(self):
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            super().step()

    start()
    model = block()
    optimizer = Summing(model.parameters())
    for step in STEPS:
        x = draw(step, SAMPLES, 8)
        model(x if fault == "unsplit" else own_samples(x, 0)).square().sum().backward()
        step_all(optimizer)


def torchs_dtensor(_fault):
    """Torch's own tensor parallelism."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in STEPS:
        model(draw(step, SAMPLES, 8)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.01)
        step_all(optimizer)


def fit(steps, module=None):
    """Training that involves no other rank."""
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight] if module is None else module.parameters(), lr=1e-6)
    for _ in range(steps):
        (weight if module is None else module(weight)).square().sum().backward()
        step_all(optimizer)


def after_a_fit(fault):
    """The model does not exist until the first optimiser is past its steps."""
    start(context_parallel_size=2)
    fit(10)
    fit(10**9 if fault == "endless" else 10, layers.Linear(2, 2))
    train_under_cp(fault)


def fit_on_one_rank(_fault):
    start()
    model = layers.data_parallel(layers.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    if dist.get_rank() == 0:
        fit(10, nn.Linear(2, 2))
    for step in STEPS:
        model(own_samples(draw(step, SAMPLES, 8), 0)).square().sum().backward()
        step_all(optimizer)


def endless(fault):
    """Nothing but the gradients shows that the ranks train this model together."""
    dist.init_process_group("gloo")
    if fault == "layout":
        ps.initialize_model_parallel()
    model = block()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10**9):
        x = draw(step, SAMPLES, 8).chunk(dist.get_world_size())[dist.get_rank()]
        model(x).square().sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        step_all(optimizer)


def rare_steps(fault):
    """The second model steps once after every five of the first's steps."""
    start()
    models = [layers.data_parallel(layers.Linear(8, 8, name=name)) for name in "ab"]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    for step in range(10**9):
        x = own_samples(draw(step, SAMPLES, 8), 0)
        is_second = step % 6 == 5
        count = len(x) if fault == "count" and is_second else SAMPLES
        (models[is_second](x).square().sum() / count).backward()
        step_all(optimizers[is_second])


def masked_loss(fault):
    """Samples have different lengths, so the mean of the ranks' means is not the batch's."""
    start()
    gpt = layers.GPT(VOCAB, 16, 1, 2)
    model = layers.data_parallel(gpt)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    kept = torch.arange(LENGTH)[:, None] <= torch.arange(SAMPLES)
    own_kept = own_samples(kept, 1)
    count = own_kept.sum() * dist.get_world_size() if fault == "means" else kept.sum()
    for step in STEPS:
        own = own_samples(tokens(step), 1)
        ((gpt.loss(model(own[:-1]), own[1:]) * own_kept).sum() / count).backward()
        layers.clip_grad_norm_(model, 1.0)
        step_all(optimizer)


def log_probabilities(fault):
    """A sum that autograd does not see gives the right values, and wrong gradients."""

    def total(x):
        if fault != "raw":
            return layers.mappings.reduce_from_tensor_model_parallel_region(x)
        x = x.clone()
        dist.all_reduce(x.data, group=ps.get_tensor_model_parallel_group())
        return x

    start(tensor_model_parallel_size=2)
    model = layers.GPT(VOCAB, 16, 1, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in STEPS:
        logits = model(tokens(step)[:-1])
        width = logits.shape[-1]
        own = tokens(step)[1:] - width * ps.get_tensor_model_parallel_rank()
        is_own = (own >= 0) & (own < width)
        norm = total(logits.exp().sum(-1)).log()
        picked = logits.gather(-1, own.clamp(0, width - 1)[..., None])[..., 0]
        found = total((picked - norm) * is_own) if fault == "raw" else total(picked * is_own) - norm
        (found * torch.linspace(-1, 2, SAMPLES)).mean().backward()
        layers.clip_grad_norm_(model, 1.0)
        step_all(optimizer)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else None)
