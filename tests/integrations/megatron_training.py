"""A small run of Megatron's own GPT, DDP, optimiser, schedule and checkpoints, on a CPU."""

import functools
import importlib
import queue
from contextlib import nullcontext, suppress
from unittest import mock

import torch

VOCABULARY = 32
LENGTH = 8
MICROBATCHES = 4


def put_megatron_on_the_cpu():
    """It takes every device for a GPU. No group and no accessor is touched."""

    def on_cpu(make):
        @functools.wraps(make)
        def made(*args, device=None, **kwargs):
            return make(*args, device="cpu" if device == "cuda" else device, **kwargs)

        return made

    for name in ("tensor", "zeros", "empty", "ones", "full"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.current_stream = torch.cuda.Stream = mock.MagicMock()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.stream = lambda _: nullcontext()
    torch.Tensor.cuda = lambda self, *_, **__: self
    kind_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: (
        kind_of(self, *args) if args else kind_of(self).replace("torch.", "torch.cuda.")
    )
    tensor_parallel = importlib.import_module("megatron.core.tensor_parallel")
    tensor_parallel.get_cuda_rng_tracker = mock.MagicMock()
    # Its writer would start a server for this queue, which outlives the rank.
    with suppress(ImportError):
        writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
        importlib.import_module(writer)._results_queue = queue.Queue()


def import_megatron():
    for name in ("optimizer", "dist_checkpointing", "pipeline_parallel", "models.gpt"):
        importlib.import_module(f"megatron.core.{name}")
    importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")


class Run:
    """With `groups`, Megatron is handed that collection. Without, it asks `parallel_state`."""

    def __init__(self, tp, pp, groups=None, *, sharded_optimizer=True):
        from megatron.core import distributed, optimizer, transformer
        from megatron.core.models import gpt
        from megatron.core.process_groups_config import ProcessGroupCollection

        self._given = {} if groups is None else {"pg_collection": groups}
        self._groups = groups or ProcessGroupCollection.use_mpu_process_groups()
        self._config = transformer.TransformerConfig(
            num_layers=2,
            hidden_size=16,
            num_attention_heads=4,
            hidden_dropout=0,
            attention_dropout=0,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            pipeline_dtype=torch.float32,
            use_cpu_initialization=True,
            init_method_std=0.3,
            cross_entropy_loss_fusion=True,  # in 0.16, the plain one ignores the collection
            finalize_model_grads_func=distributed.finalize_model_grads,
        )
        torch.manual_seed(0)
        self.module = gpt.GPTModel(
            self._config,
            gpt.gpt_layer_specs.get_gpt_layer_local_spec(),
            vocab_size=VOCABULARY,
            max_sequence_length=LENGTH,
            pre_process=self._groups.pp.rank() == 0,
            post_process=self._groups.pp.rank() == pp - 1,
            share_embeddings_and_output_weights=True,
            **self._given,
        )
        sharding = {"use_distributed_optimizer": sharded_optimizer}
        self._model = distributed.DistributedDataParallel(
            self._config,
            distributed.DistributedDataParallelConfig(**sharding),
            self.module,
            **self._given,
        )
        self._optimizer = optimizer.get_megatron_optimizer(
            optimizer.OptimizerConfig(lr=0.01, clip_grad=1.0, **sharding),
            [self._model],
            use_gloo_process_groups=groups is None,
            **self._given,
        )

    def step(self, number):
        """The microbatches' losses, on the last stage, and the gradient norm."""
        from megatron.core.pipeline_parallel import p2p_communication, schedules

        generator = torch.Generator().manual_seed(100 * number + self._groups.dp.rank())
        batches = torch.randint(VOCABULARY, (MICROBATCHES, 2, 2, LENGTH), generator=generator)
        schedule = schedules.forward_backward_no_pipelining
        given = dict(self._given)
        if self._groups.pp.size() > 1:
            schedule = schedules.forward_backward_pipelining_without_interleaving
            if given:
                sends = p2p_communication.P2PCommunicator(self._groups.pp, self._config)
                given["p2p_communicator"] = sends
        self._model.zero_grad_buffer()
        self._optimizer.zero_grad()
        losses = schedule(
            forward_step_func=_forward,
            data_iterator=iter(batches),
            model=[self._model],
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=2,
            **given,
        )
        has_stepped, norm, _ = self._optimizer.step()
        assert has_stepped
        return losses, float(norm)

    def weights(self):
        return {name: weight.tolist() for name, weight in self.module.named_parameters()}

    def save(self, folder):
        from megatron.core import dist_checkpointing

        folder.mkdir(exist_ok=True)
        torch.distributed.barrier()
        dist_checkpointing.save(self._sharded_state(), str(folder))

    def load(self, folder):
        from megatron.core import dist_checkpointing

        self.module.load_state_dict(dist_checkpointing.load(self._sharded_state(), str(folder)))

    def _sharded_state(self):
        return self.module.sharded_state_dict(metadata={"dp_cp_group": self._groups.dp_cp})


def _forward(batches, model):
    tokens, labels = next(batches)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    output = model(tokens, torch.arange(LENGTH).expand(2, LENGTH), future, labels=labels)
    return output, lambda losses: (losses.mean(), losses.mean().item())
