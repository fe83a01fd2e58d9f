"""`GroupedLinear`: Transformer Engine's linear layer for several experts."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Unpack

from parallel_state import ArgumentError, LayoutError
from parallel_state._torch_private import never_compiled, reshape_result
from parallel_state._validation import one_of, whole_number

from ..._ops import RowGroups
from ..base import Layer
from ..config import LayerConfig, LayerOptions
from ..init import InitMethod
from ..te_keywords import check_keywords
from ..te_positions import with_te_positions
from .local_experts import Experts


class GroupedLinear(Layer):
    """A linear layer for each of this rank's experts, applied to consecutive rows of the input.

    Its parameters are `weight0`, `bias0`, `weight1` and so on. In the whole model, and so in
    checkpoints, they are numbered over all expert-parallel ranks.

    Example:
        experts = layers.GroupedLinear(3, 64, 256, bias=False, name="experts")
        y = experts(torch.randn(10, 64), m_splits=[4, 0, 6])

    Args:
        num_gemms: The experts on this rank. Expert-parallel rank `r` has those from
            `r * num_gemms` on.
        in_features: The size of each input, over all ranks.
        out_features: The size of each output, over all ranks.
        bias: Whether each expert adds a learned bias.
        return_bias: Return the list of biases beside the product, and do not add them.
        parallel_mode: "column" or "row" splits each weight over expert TP. As in Transformer
            Engine, the layer does not communicate: summing the terms is the caller's work.
        sequence_parallel: Unused, as the layer does not communicate.
        init_method: Fills one expert's whole weight, of which each rank then keeps its shard.
        fuse_wgrad_accumulation: Add each weight's gradient into its `main_grad`.
        options: The keywords of every layer: see `Linear`. `tp_group` is the expert TP group.
    """

    @with_te_positions
    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(LayerConfig.of(type(self), options, has_experts=True))
        config = self._config
        config.log_if_one_process()
        self.num_gemms = whole_number("num_gemms", num_gemms)
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.parallel_mode = one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        self.return_bias = return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        if parallel_mode == "row" and config.size > 1 and bias and not return_bias:
            raise LayoutError(
                f"Each of etp={config.size} ranks would add the bias to its term of a row-parallel "
                "product. Pass bias=False, or return_bias=True."
            )

        is_row = parallel_mode == "row"
        argument = "in_features" if is_row else "out_features"
        weight_spec = config.shard((out_features, in_features), parallel_mode, argument)
        bias_spec = config.shard((out_features,), None if is_row else parallel_mode, argument)
        self.experts = Experts(config, num_gemms)
        for own, index in enumerate(self.experts):
            self._declare(f"weight{own}", weight_spec, init_method, key=f"weight{index}")
            self._declare(f"bias{own}", bias_spec if bias else None, 0.0, key=f"bias{index}")

    @never_compiled
    def forward(
        self,
        inp: torch.Tensor,
        m_splits: Sequence[int] | torch.Tensor,
        is_first_microbatch: bool | None = None,
        **options: object,
    ) -> Any:
        """Apply the layer. An expert with no rows gets a gradient of zeros.

        Args:
            inp: [..., features], whose rows are sorted by expert.
            m_splits: How many rows each expert has. Reading a tensor on a GPU waits for it.
            is_first_microbatch: With `fuse_wgrad_accumulation`, True overwrites `main_grad` instead
                of adding to it.
            options: Transformer Engine's other keywords. One that turns a feature on is refused.
        """
        check_keywords(self.forward, options)
        self._config.coordinates.require_up_to_date("ep")
        weights = [getattr(self, f"weight{own}") for own in range(self.num_gemms)]
        biases = [getattr(self, f"bias{own}") for own in range(self.num_gemms)]
        dtype = self._check_input(inp, weights[0].shape[1], weights[0])
        x = inp.reshape(-1, inp.shape[-1]).to(dtype)
        groups = self._groups(m_splits, x)
        added = None if biases[0] is None or self.return_bias else biases
        overwrite = bool(is_first_microbatch) if self.fuse_wgrad_accumulation else None
        y = self.experts.apply_to(x, groups, [(weights, added)], self._backend_for(x), overwrite)
        y = reshape_result(y, (*inp.shape[:-1], y.shape[1]))
        if not self.return_bias:
            return y
        # Return copies, since FSDP2 frees the parameters when this returns.
        return y, [y.new_empty(0) if one is None else one.to(dtype, copy=True) for one in biases]

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, name={self.name!r}"

    def _groups(self, m_splits: Sequence[int] | torch.Tensor, x: torch.Tensor) -> RowGroups:
        given = m_splits.tolist() if isinstance(m_splits, torch.Tensor) else m_splits
        sizes = [whole_number("m_splits", size, least=0) for size in given]
        if len(sizes) != self.num_gemms or sum(sizes) != len(x):
            raise ArgumentError(
                f"{self._label} has {self.num_gemms} experts and got {len(x)} rows, but m_splits "
                f"has {len(sizes)} sizes that add up to {sum(sizes)}. Pass each expert's rows."
            )
        return RowGroups.of(sizes, x.device)
