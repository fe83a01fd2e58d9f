"""A language model of torch's own modules, made parallel by `declare` and `layers.mappings`."""

import torch
import torch.nn.functional as F
from torch import nn

import layers
import parallel_state as ps
from layers import mappings

VOCAB, HIDDEN, FFN, BLOCKS, LENGTH, SAMPLES = 11, 8, 12, 2, 8, 4
DOUBLE = {"dtype": torch.float64}
INIT = layers.normal_init(0.3)


def near_one(weight):
    nn.init.uniform_(weight, 0.5, 1.5)


class Block(nn.Module):
    """A norm and a gated MLP under sequence parallelism."""

    def __init__(self, name, dropout=0.25):
        super().__init__()
        inner = FFN // ps.get_tensor_model_parallel_world_size()
        self.norm = nn.LayerNorm(HIDDEN, **DOUBLE)
        self.up = nn.Linear(HIDDEN, 2 * inner, bias=False, **DOUBLE)
        self.down = nn.Linear(inner, HIDDEN, bias=False, **DOUBLE)
        self.inner_dropout = layers.Dropout(dropout, name=f"{name}.inner", split_features=True)
        self.outer_dropout = layers.Dropout(dropout, name=f"{name}.outer", sequence_parallel=True)
        for module, key, keywords in (
            ("norm", "weight", {"partial_grad": True, "init": near_one}),
            ("norm", "bias", {"partial_grad": True, "init": INIT}),
            ("up", "weight", {"split_dim": 0, "parts": 2, "init": INIT}),
            ("down", "weight", {"split_dim": -1, "init": nn.init.xavier_uniform_}),
        ):
            global_name = f"{name}.{module}.{key}"
            layers.declare(getattr(self, module), key, global_name=global_name, **keywords)

    def forward(self, x):
        whole = mappings.gather_from_sequence_parallel_region(self.norm(x))
        gate, value = self.up(whole).chunk(2, dim=-1)
        term = self.down(self.inner_dropout(F.silu(gate) * value))
        return x + self.outer_dropout(mappings.reduce_scatter_to_sequence_parallel_region(term))


class Model(nn.Module):
    """This stage's part. Its blocks are in a list, so only `global_name` tells them apart."""

    def __init__(self):
        super().__init__()
        self.embedding = self.head = None
        each = BLOCKS // ps.get_pipeline_model_parallel_world_size()
        first = each * ps.get_pipeline_model_parallel_rank()
        if ps.is_pipeline_first_stage():
            self.embedding = nn.Embedding(VOCAB, HIDDEN, **DOUBLE)
            layers.declare(self.embedding, "weight", tie="words", init=INIT)
        self.blocks = nn.Sequential(*(Block(f"blocks.{n}") for n in range(first, first + each)))
        if ps.is_pipeline_last_stage():
            self.head = nn.Linear(HIDDEN, VOCAB, bias=False, **DOUBLE)
            if self.embedding is not None:
                self.head.weight = self.embedding.weight
            layers.declare(self.head, "weight", tie="words")

    def forward(self, x):
        if self.embedding is not None:
            x = mappings.scatter_to_sequence_parallel_region(self.embedding(x))
        x = self.blocks(x)
        if self.head is not None:
            x = self.head(mappings.gather_from_sequence_parallel_region(x, False))
        return x


def materialize(model):
    """What torch's own recipe does with a model from the meta device."""
    model.to_empty(device="cpu")
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


class Trainer:
    """Takes a `Model` through steps on the current layout."""

    def __init__(self, model, *, fsdp=False, deferred=False):
        self.model = layers.data_parallel(model, fsdp=fsdp)
        self.samples = SAMPLES // ps.get_data_parallel_world_size()
        self.first = self.samples * ps.get_data_parallel_rank()
        splits = ps.get_tensor_model_parallel_world_size() * ps.get_context_parallel_world_size()
        self.pipeline = layers.Pipeline(
            self.model,
            self.loss,
            microbatches=2,
            activation_shape=(LENGTH // splits, self.samples // 2, HIDDEN),
            deferred=deferred,
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)

    @staticmethod
    def loss(logits, target):
        total = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
        return total / (LENGTH * SAMPLES)

    def passes(self, step):
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(VOCAB, (LENGTH + 1, SAMPLES), generator=generator)
        tokens = tokens[:, self.first : self.first + self.samples]
        inputs, targets = (layers.split_sequence(x).chunk(2, 1) for x in (tokens[:-1], tokens[1:]))
        return self.pipeline.step(inputs, targets, step=step, first_sample=self.first)

    def train(self, steps):
        """Each step's loss and gradient norm, and then the weights."""
        figures = []
        for step in steps:
            figures.append(self.passes(step))
            figures.append(layers.clip_grad_norm_(self.model, 0.5))
            self.optimizer.step()
            self.optimizer.zero_grad()
        layers.check_replicas(self.model)
        return {"figures": torch.stack(figures), **layers.full_state_dict(self.model)}
