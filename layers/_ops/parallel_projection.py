"""A column-parallel or row-parallel matrix product: where its collectives go, in both passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8._casts import CastConfig, Quantized

from .._backends import Operand, Weight, data_of, with_data
from .collectives import AsyncResult, all_gather, all_reduce_, own_part, reduce_scatter
from .delayed_wgrad import Shard, WgradProduct
from .overlap import ChunkProduct, all_gather_and_multiply, multiply_and_reduce_scatter
from .projection import Gradients, NeedsGrad, Parameters, Projection, Prologue, by_columns


class TensorParallel(NamedTuple):
    """How a layer's products are split. With no `group`, they are not.

    Attributes:
        overlaps: Run the collectives of sequence parallelism in chunks, beside their products.
    """

    group: dist.ProcessGroup | None
    sequence_parallel: bool
    overlaps: bool


def projection_for(mode: str | None, parallel: TensorParallel) -> Callable[..., Projection]:
    """The kind of `Projection` for a `parallel_mode`. Call it with that class's arguments."""
    group, sequence_parallel, overlaps = parallel
    if mode is None or group is None:
        return Projection
    kind = ColumnProjection if mode == "column" else RowProjection
    return partial(kind, group=group, sequence_parallel=sequence_parallel, overlaps=overlaps)


@dataclass(kw_only=True)
class _ParallelProjection(Projection):
    """What the two modes share: each gathers before one product, and sums after another."""

    group: dist.ProcessGroup
    sequence_parallel: bool
    overlaps: bool

    def _gather(self, own: Operand) -> Operand:
        return with_data(own, all_gather(data_of(own), self.group).wait())

    def _own_rows(self, whole: Operand) -> Operand:
        """A copy of this rank's rows of a gathered operand, with the scales of all."""
        return with_data(whole, own_part(data_of(whole), self.group))

    def _sum(self, term: torch.Tensor, in_background: bool) -> AsyncResult:
        if self.sequence_parallel:
            return reduce_scatter(term, self.group, in_background)
        return all_reduce_(term, self.group, in_background)

    def _has_blocks(self, role: str) -> bool:
        return self._casts is not None and self._casts.block_of(role) is not None

    def _can_overlap(self, rows: int, role: str) -> bool:
        """Whether to overlap, in chunks of so many `rows`. None may cut through a scale's tile."""
        # A compiler places its own waits.
        if not (self.overlaps and self.sequence_parallel) or torch.compiler.is_compiling():
            return False
        block = None if self._casts is None else self._casts.block_of(role)
        return rows > 0 and (block is None or rows % block[0] == 0)

    def _output_in_chunks(
        self, weight: Weight, bias: torch.Tensor | None, cast: CastConfig | None = None
    ) -> ChunkProduct:
        def multiply(tokens: Operand, out: torch.Tensor) -> None:
            self.backend.output(self._by_rows(tokens, cast), weight, bias, self.dtype, out)

        return ChunkProduct(multiply, _shape_of(weight)[0], self.dtype)

    def _input_gradient_in_chunks(
        self, weight: Weight, cast: CastConfig | None = None
    ) -> ChunkProduct:
        def multiply(grad: Operand, out: torch.Tensor) -> None:
            self.backend.input_gradient(self._by_rows(grad, cast), weight, self.dtype, out)

        return ChunkProduct(multiply, _shape_of(weight)[1], self.dtype)

    def _by_rows(self, chunk: Operand, cast: CastConfig | None) -> Operand:
        """With a `cast`, the chunk in blocks along its rows. Those down the columns span chunks."""
        if cast is None:
            return chunk
        return self.backend.quantize(data_of(chunk), replace(cast, columnwise=False))


class ColumnProjection(_ParallelProjection):
    """Each rank has some output features. The input's gradient is a sum over the ranks.

    Under sequence parallelism it gathers the tokens, keeps only its own, and gathers them again.
    """

    def forward(
        self, x: torch.Tensor, parameters: Parameters, needs: NeedsGrad
    ) -> tuple[torch.Tensor, Prologue, Weight]:
        if not self.sequence_parallel:
            return super().forward(x, parameters, needs)
        cast = None
        if self._casts is not None and self._has_blocks("x"):  # they may span ranks, so they wait
            cast = self._casts.input(self.product, self.group)
            own, mean, rstd = self._prologue(x, parameters, None)
        else:  # ranks gather row-major data, so the transpose is left until later
            own, mean, rstd = self._tokens(x, parameters, False, self.group)
        weight, bias = self._weight_and_bias(parameters, own, needs.input)

        y = None
        if self._can_overlap(own.shape[0], "x"):
            product = self._output_in_chunks(weight, bias, cast)
            tokens, y = all_gather_and_multiply(own, product, self.group)
        else:
            tokens = self._gather(own)
        if self._casts is not None and cast is not None:
            cast.columnwise, whole = needs.weight, data_of(tokens)
            tokens = self.backend.quantize(whole, cast)
            tokens = self._casts.finish(self.product, "input", cast, tokens, lambda: whole)
            own = self._own_rows(by_columns(tokens))
        y = self._output(weight, bias, tokens) if y is None else y
        return y, (own, mean, rstd), by_columns(weight)

    def backward(
        self, grad: Operand, tokens: Operand | None, weight: Weight | None, needs: NeedsGrad
    ) -> Gradients:
        own = None
        if tokens is not None:
            own = Shard(tokens, self.group if self.sequence_parallel else None)
        gather = own.gather() if own is not None and not needs.is_weight_delayed else None
        uncast = data_of(grad) if needs.bias else None
        if self._casts is not None and not isinstance(grad, Quantized):
            grad = self.cast_gradient(partial(self._quantize, grad), needs.weight)

        # The input's gradient goes first, so that its sum runs during the weight's product. If that
        # is left for later, only chunks can hide it.
        grad_x = None
        rows = grad.shape[0] // self.group.size()
        if weight is not None and gather is None and self._can_overlap(rows, "grad"):
            product = self._input_gradient_in_chunks(weight)
            grad_x = AsyncResult(multiply_and_reduce_scatter(grad, product, self.group))
        elif weight is not None:
            grad_x = self._sum(self._input_gradient(weight, grad), in_background=True)

        grad_bias = None if uncast is None else uncast.sum(0)
        grad_weight: torch.Tensor | WgradProduct | None = None
        if own is not None and gather is not None:
            whole = with_data(own.rows, gather.wait())
            grad_weight = self._weight_gradient(by_columns(grad), whole)
        elif own is not None:
            grad_weight = WgradProduct(self._weight_gradient, Shard(by_columns(grad), None), own)
        return None if grad_x is None else grad_x.wait(), grad_weight, grad_bias


class RowProjection(_ParallelProjection):
    """Each rank has some input features. The output is a sum over the ranks.

    Under sequence parallelism each keeps its own tokens' sums, and gathers their gradients.
    """

    def forward(
        self, x: torch.Tensor, parameters: Parameters, needs: NeedsGrad
    ) -> tuple[torch.Tensor, Prologue, Weight]:
        tokens, mean, rstd = self._tokens(x, parameters, needs.weight, None)
        weight, bias = self._weight_and_bias(parameters, tokens, needs.input)
        if self._can_overlap(x.shape[0] // self.group.size(), "x"):
            product = self._output_in_chunks(weight, None)
            y = multiply_and_reduce_scatter(tokens, product, self.group)
        else:
            y = self._sum(self._output(weight, None, tokens), in_background=False).wait()
        y = y if bias is None else y.add_(bias)
        return y, (by_columns(tokens), mean, rstd), by_columns(weight)

    def backward(
        self, grad: Operand, tokens: Operand | None, weight: Weight | None, needs: NeedsGrad
    ) -> Gradients:
        if not self.sequence_parallel:
            return super().backward(grad, tokens, weight, needs)
        own = data_of(grad)
        grad_x: torch.Tensor | None
        if weight is not None and self._can_overlap(own.shape[0], "grad"):
            whole, grad_x = self._gather_beside_input_gradient(own, weight, needs.weight)
            grad_bias = self._sum_of_all_rows(own) if needs.bias else None
        else:
            whole = self._gather(own)
            grad_bias = data_of(whole).sum(0) if needs.bias else None
            whole = self.cast_gradient(partial(self._quantize, data_of(whole)), needs.weight)
            grad_x = None if weight is None else self._input_gradient(weight, whole)
        if tokens is None:
            return grad_x, None, grad_bias
        if not needs.is_weight_delayed:
            return grad_x, self._weight_gradient(by_columns(whole), tokens), grad_bias
        # Only this rank's rows wait, and are gathered again. The whole would take too much memory.
        kept = self._own_rows(by_columns(whole)) if isinstance(whole, Quantized) else own
        shards = Shard(kept, self.group), Shard(tokens, None)
        return grad_x, WgradProduct(self._weight_gradient, *shards), grad_bias

    def _gather_beside_input_gradient(
        self, own: torch.Tensor, weight: Weight, columnwise: bool
    ) -> tuple[Operand, torch.Tensor]:
        """All ranks' gradients, as the weight's product takes them, and the input's gradient."""
        if self._casts is None or not self._has_blocks("grad"):
            rows = self.cast_gradient(partial(self._quantize, own), False, self.group)
            return all_gather_and_multiply(rows, self._input_gradient_in_chunks(weight), self.group)
        cast = self._casts.gradient(self.product, lambda: own, None)
        product = self._input_gradient_in_chunks(weight, cast)
        whole, grad_x = all_gather_and_multiply(own, product, self.group)
        return self.cast_gradient(partial(self._quantize, data_of(whole)), columnwise), grad_x

    def _sum_of_all_rows(self, own: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(own.dtype, torch.float32)  # so that it is rounded only once
        return all_reduce_(own.sum(0, dtype=wide), self.group).wait().to(own.dtype)


def _shape_of(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, Quantized):
        return weight.shape
    return sum(part.shape[0] for part in weight), weight[0].shape[1]
