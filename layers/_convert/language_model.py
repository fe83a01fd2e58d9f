"""What a converted model of transformers' does differently: its loss, `generate`, and refusals."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parallel_state import LayoutError
from parallel_state._groups import Coordinates

from .._modules import override
from .._ops import vocab_parallel_cross_entropy
from . import transformers_private
from .context_parallel import own_tokens
from .conversion import Conversion
from .export import save_pretrained_method
from .linear import ConvertedLinear, has_split_output
from .operations import Forward, one_operation
from .plan import WHOLE_STYLES, Styles
from .tensor_parallel import is_plain_embedding, is_plain_linear

# These would give each shard values or sizes of its own.
_NEED_WHOLE_TENSORS = ("init_weights", "initialize_weights", "resize_token_embeddings")


def style_vocabulary(conversion: Conversion, model: nn.Module, styles: Styles) -> None:
    """Split the embedding and the head by words, unless the plan or a tie needs them whole."""
    embedding, head = transformers_private.vocabulary_of(model)
    ends: dict[nn.Module, str] = {}
    for end, is_plain, style in (
        (embedding, is_plain_embedding, "embedding_rowwise"),
        (head, is_plain_linear, "colwise_gather_output"),
    ):
        if end is not None and styles.pop(end, None) not in WHOLE_STYLES and is_plain(end):
            ends[end] = style
    holders = [conversion.holders[parameter] for end in ends for parameter in end.parameters()]
    if all(module in ends for some in holders for module, _ in some):
        styles.update(ends.items())


def plan_language_model(conversion: Conversion, model: Any, sequence_parallel: bool) -> None:
    """Plan the overrides of one of transformers' models."""
    calls = _ModelCalls(conversion, model, sequence_parallel)
    calls.refuse_outputs(model, {"labels": True})
    conversion.override(model, calls.forward)
    for inner in list(model.modules())[1:]:
        if hasattr(type(inner), "save_pretrained") and conversion.stack in inner.modules():
            conversion.override(inner, calls.inner_forward)
    if transformers_private.has_causal_loss(model):
        conversion.edit(model, lambda model: setattr(model, "loss_function", calls.loss))
    if hasattr(type(model), "generate"):
        conversion.edit(model, partial(override, name="generate", function=calls.generate))


def plan_whole_tensor_methods(conversion: Conversion) -> None:
    """Plan for transformers' and peft's methods that would take shards for whole tensors."""
    for module in conversion.paths:
        if hasattr(type(module), "save_pretrained"):
            conversion.edit(module, _guard_methods)


def _guard_methods(module: nn.Module) -> None:
    override(module, "save_pretrained", save_pretrained_method)
    if hasattr(type(module), "set_use_kernels"):
        override(module, "set_use_kernels", _set_use_kernels)
    for name in _NEED_WHOLE_TENSORS:
        if hasattr(type(module), name):
            override(module, name, partial(_refuse_method, name))


def _set_use_kernels(
    _: nn.Module, _replaced: Forward, /, use_kernels: bool, *_args: Any, **_kwargs: Any
) -> None:
    if use_kernels:
        raise LayoutError(
            "A converted model cannot use kernels from the Hub, which would replace the modules "
            "that communicate. Leave use_kernels off."
        )


def _refuse_method(name: str, /, *_: Any, **__: Any) -> NoReturn:
    raise LayoutError(
        f"{name}() needs the model's own, whole layers. Load the model with transformers, call it "
        "there, and then call parallelize(), or save the model for layers.from_pretrained()."
    )


class _ModelCalls:
    """The overrides of one model's `forward`, `loss_function` and `generate`."""

    def __init__(self, conversion: Conversion, model: nn.Module, sequence_parallel: bool) -> None:
        self._coordinates = conversion.coordinates
        self._sequence_parallel = sequence_parallel
        self._arguments = list(inspect.signature(model.forward).parameters)
        self._count: torch.Tensor | int | None = None  # of the call that is running
        self._split_vocabulary: int | None = None

    def forward(self, model: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(zip(self._arguments, args, strict=False)) | kwargs
        self.refuse_outputs(model, kwargs)
        sizes = self._coordinates.sizes
        has_labels = kwargs.get("labels") is not None
        # A cache is off unless it is asked for. With one, transformers ignores packed documents,
        # and layouts that cannot have a cache would train another model than the rest.
        if "use_cache" in self._arguments and (has_labels or sizes["cp"] * sizes["pp"] > 1):
            kwargs["use_cache"] = bool(kwargs.get("use_cache")) and sizes["cp"] * sizes["pp"] == 1
        has_our_loss = transformers_private.loss_function_of(model) == self.loss
        if has_labels and sizes["cp"] > 1 and not has_our_loss:
            raise LayoutError(
                "The model's loss_function has been replaced, and cannot know which labels are "
                "this context-parallel rank's. Leave labels out, and use the logits."
            )
        if not ((has_labels and has_our_loss) or sizes["cp"] > 1):
            return forward(**kwargs)

        wants_dict = kwargs.pop("return_dict", None)
        run = partial(forward, **kwargs, return_dict=True)
        output = self._with_split_logits(model, run, kwargs) if has_labels else run()
        wants_dict = model.config.return_dict if wants_dict is None else wants_dict
        return output if wants_dict else output.to_tuple()

    def _with_split_logits(self, model: Any, run: Forward, kwargs: dict[str, Any]) -> Any:
        head = model.get_output_embeddings()
        is_split = isinstance(head, ConvertedLinear) and head.gathers_output
        self._count = kwargs.get("num_items_in_batch")  # some models do not pass it on
        if is_split:
            self._split_vocabulary, head.gathers_output = head.out_features, False
        try:
            output = run()
        finally:
            if is_split:
                head.gathers_output = True
            self._count = self._split_vocabulary = None
        if not is_split and self._coordinates.sizes["cp"] == 1:
            return output
        # A part of the logits would pass for all of them, as in an argmax.
        return type(output)(**{key: value for key, value in output.items() if key != "logits"})

    def loss(
        self,
        logits: torch.Tensor,
        labels: torch.Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        """This rank's term of the loss, from its part of the logits and the whole labels."""
        targets = shift_labels
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = targets.to(logits.device)
        counts = (num_items_in_batch, self._count)
        count = next((one for one in counts if one is not None), None)
        if count is None:
            count = (targets != ignore_index).sum()
        if self._coordinates.sizes["cp"] > 1:
            targets = own_tokens(targets, self._coordinates, padding=ignore_index)
        total = summed_loss(
            logits, targets, ignore_index, self._split_vocabulary, self._coordinates
        )
        return total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)

    def generate(self, model: Any, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
        sizes = self._coordinates.sizes
        for axis in ("pp", "cp"):
            if sizes[axis] > 1:
                raise LayoutError(
                    f"generate() cannot run under {axis}={sizes[axis]}, since it needs every layer "
                    "and the whole sequence on each rank. Use a model under a context with "
                    f"{axis}=1, which layers.reshard() can fill."
                )
        if sizes["tp"] % (sizes["ep"] * sizes["etp"]):  # experts are shared among replicas
            kwargs.setdefault("synced_gpus", True)  # a replica that has finished still has experts
        group = self._coordinates.group("tp")
        with nullcontext() if group is None else _first_ranks_generator(group, model.device):
            return generate(*args, **kwargs)

    def inner_forward(self, model: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The `forward` of a model inside, such as `model.model`, which users also call."""
        self.refuse_outputs(model, kwargs)
        return forward(*args, **kwargs)

    def refuse_outputs(self, model: Any, kwargs: dict[str, Any]) -> None:
        """Refuse a cache, output or loss that would cover only this rank's tokens or layers."""
        sizes = self._coordinates.sizes
        is_partial = self._sequence_parallel or sizes["cp"] * sizes["pp"] > 1
        config = model.config.get_text_config()

        def is_on(name: str) -> bool:
            value = kwargs.get(name)
            return bool(getattr(config, name, None) if value is None else value)

        has_aux_loss = is_on("output_router_logits") and kwargs.get("labels") is not None
        if has_aux_loss and (is_partial or sizes["dp"] > 1):
            raise LayoutError(
                "output_router_logits=True adds the routers' auxiliary loss, which needs every "
                "token of the batch and every layer on one rank. Set it to False, or use tensor "
                "parallelism alone."
            )
        names = ("output_hidden_states", "output_attentions", "output_router_logits")
        asked = [f"{name}=True" for name in names if is_partial and is_on(name)]
        if is_on("output_attentions") and any(map(has_split_output, model.modules())):
            asked.append("output_attentions=True")
        if sizes["cp"] * sizes["pp"] > 1:
            asked += [name for name in ("cache", "past_key_values") if kwargs.get(name) is not None]
        if asked:
            raise LayoutError(
                f"The model is given {asked[0]}, but a rank has only some of the heads, tokens or "
                "layers. Leave it out, or use a layout that does not split them."
            )


@one_operation
def summed_loss(
    logits: torch.Tensor,
    targets: torch.Tensor,
    ignore_index: int,
    split_vocabulary: int | None,
    coordinates: Coordinates,
) -> torch.Tensor:
    """The sum of the tokens' losses.

    `split_vocabulary` is the whole vocabulary's size if the logits are split, and otherwise None.
    """
    logits, targets = logits.flatten(0, -2), targets.flatten()
    if split_vocabulary is None:
        return F.cross_entropy(logits.float(), targets, ignore_index=ignore_index, reduction="sum")
    losses = vocab_parallel_cross_entropy(
        logits,
        targets,
        ignore_index=ignore_index,
        vocab_size=split_vocabulary,
        context=coordinates.context,
    )
    return losses.sum()


@contextmanager
def _first_ranks_generator(group: dist.ProcessGroup, device: torch.device) -> Iterator[None]:
    """Lend all ranks the first one's random state, or each would sample its own tokens."""
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    own = generator.get_state()
    first = own.to(device, copy=True)
    dist.broadcast(first, group_src=0, group=group)
    generator.set_state(first.cpu())
    try:
        yield
    finally:
        if not torch.equal(own, first.cpu()):  # ranks that were in step stay so
            generator.set_state(own)
