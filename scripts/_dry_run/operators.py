"""The values of torch's CUDA operators.

Each runs twice. Its CUDA kernel makes its checks, its allocations and its launches, which do
nothing. Then its CPU kernel, or a counterpart of ours, computes the result over the same bytes.

The CUDA kernels are replaced in the dispatcher. A dispatch mode would hold for one thread only,
and would change the paths that autograd, checkpoints and compilers take.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from . import stub
from .counterparts import COUNTERPARTS
from .randomness import Philox

Kernel = Callable[[], Any]  # with its arguments

_MOST_SMALL_FLOATS = 2**10  # enough for losses, norms and scales
_MOST_SMALL_INTEGERS = 2**17  # for tokens and counts
_MOST_SMALL_BYTES = 2**22  # and for the text and the pickles that ranks exchange
_WRITE_NO_VALUES = (
    "record_stream",
    "_efficientzerotensor",
    "is_set_to",
    "_pin_memory",
    "is_pinned",
)
_CPU_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
_ALLOCATIONS = ("empty", "empty_strided")


def is_small(dtype: torch.dtype, count: int) -> bool:
    if dtype == torch.uint8:
        return count <= _MOST_SMALL_BYTES
    return count <= (_MOST_SMALL_FLOATS if dtype.is_floating_point else _MOST_SMALL_INTEGERS)


def operators_with_kernel(namespace: str, key: str) -> list[Any]:
    """Those that have one of their own for that dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    prefix = f"{namespace}::"
    return [torch._library.utils.lookup_op(name) for name in names if name.startswith(prefix)]


def replace_kernel(
    library: torch.library.Library, operator: Any, key: str, run: Callable[..., Any]
) -> None:
    """Have `run(operator, kernel, args, kwargs)` called in place of the operator's `kernel`."""
    original = torch.library.get_kernel(operator, key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl(operator, partial(_call, run, operator, original), key, with_keyset=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(
    run: Callable[..., Any], operator: Any, original: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def kernel() -> Any:
        # The dtype keeps that of the result, and the kernel does not read the value.
        def stand_in(number: Any) -> torch.Tensor:
            dtype = torch.result_type(stub.tensors_in(args)[0], number)
            return torch.ones((), dtype=dtype, device="cpu")

        return original.call_boxed(keys, *_without_numbers(operator, args, stand_in), **kwargs)

    return run(operator, kernel, args, kwargs)


def _without_numbers(operator: Any, args: Any, as_tensor: Callable[[Any], torch.Tensor]) -> Any:
    """In `x * 2`, C++ makes a tensor of the 2. Python gets the number, and cannot pass it on."""
    for position, value in enumerate(args):
        if isinstance(value, int | float | complex) and _takes_tensor(operator, position):
            with stub.plain_torch():
                args = (*args[:position], as_tensor(value), *args[position + 1 :])
    return args


def _takes_tensor(operator: Any, position: int) -> bool:
    return str(operator._schema.arguments[position].type) in ("Tensor", "Optional[Tensor]")


def _exact_tensor(number: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(number))


class Operators:
    """Computes all values, or those of small tensors.

    Args:
        before_use: Called before the current stream reads or writes memory.
    """

    def __init__(self, *, computes_all: bool, before_use: Callable[[], None]) -> None:
        self._computes_all = computes_all
        self._before_use = before_use
        self._library = torch.library.Library("aten", "IMPL")
        for operator in _operators_with_values():
            name = operator.overloadpacket.__name__
            if operator in (torch.ops.aten.pow.Scalar, torch.ops.aten.pow.Scalar_out):
                replace_kernel(self._library, operator, "CUDA", _power_of_number)
            elif name not in _ALLOCATIONS:
                replace_kernel(self._library, operator, "CUDA", self._run)
            elif not computes_all:  # a kernel that is not computed may be meant to fill it
                replace_kernel(self._library, operator, "CUDA", self._run_and_guess)

    def are_computed(self, value: Any) -> bool:
        """Whether all the CUDA tensors in `value` are."""
        return self._computes_all or all(
            is_small(x.dtype, x.numel()) for x in stub.tensors_in(value) if x.is_cuda
        )

    def _run(self, operator: Any, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.are_computed([args, *kwargs.values()]):
            return self._guess(operator, kernel())
        if _reads_its_size_back(operator, kwargs):
            return self._run_on_cpu_alone(operator, args, kwargs)
        with stub.in_operator() as is_nested:
            if is_nested:  # the outer operator's values are all that count
                return kernel()
            philox = Philox.before(operator, args, kwargs)
            result = kernel()
        if not self.are_computed(result):
            return self._guess(operator, result)
        try:
            with stub.plain_torch():
                values = self._compute(operator, args, kwargs, philox)
                return _fill(operator, result, values)
        except (RuntimeError, IndexError):
            if self._computes_all:
                raise
            return self._guess(operator, result)  # such as an index that was itself a guess

    def _compute(
        self, operator: Any, args: Any, kwargs: dict[str, Any], philox: Philox | None = None
    ) -> Any:
        self._before_use()
        args = _without_numbers(operator, stub.on_cpu(args), _exact_tensor)
        kwargs = {name: stub.on_cpu(value) for name, value in kwargs.items()}
        if operator in COUNTERPARTS:
            random_state = {} if philox is None else {"philox": philox}
            return COUNTERPARTS[operator](*args, **kwargs, **random_state)
        if philox is None:
            return operator(*args, **kwargs)
        with philox.as_default_generator():
            return operator(*args, **kwargs)

    def _run_on_cpu_alone(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an operator whose CUDA kernel would read a size that no kernel has written."""
        torch.cuda.current_stream().synchronize()
        device = stub.tensors_in(args)[0].device
        with stub.plain_torch():
            values = self._compute(operator, args, kwargs)
            outputs = [torch.empty_like(x, device=device) for x in stub.tensors_in(values)]
            result = tuple(outputs) if isinstance(values, tuple) else outputs[0]
            return _fill(operator, result, values)

    def _run_and_guess(self, operator: Any, kernel: Kernel, *_arguments: Any) -> Any:
        return self._guess(operator, kernel())

    def _guess(self, operator: Any, result: Any) -> Any:
        """In new small tensors, floats are 1, `all` is true, and the rest is 0."""
        if operator._schema.is_mutable:
            return result
        is_all = operator.overloadpacket is torch.ops.aten.all
        for output in stub.tensors_in(result):
            if output.is_cuda and is_small(output.dtype, output.numel()):
                self._before_use()
                with stub.plain_torch():
                    stub.on_cpu(output).copy_(torch.tensor(output.is_floating_point() or is_all))
        return result


def _operators_with_values() -> Iterator[Any]:
    """The others either launch nothing themselves, or get the stub's error when they do."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # `copy_` has one kernel for all devices.
    for operator in [*operators_with_kernel("aten", "CUDA"), torch.ops.aten.copy_.default]:
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            continue
        if operator.overloadpacket.__name__ in _WRITE_NO_VALUES:
            continue
        if operator in COUNTERPARTS or any(has_kernel(operator.name(), key) for key in _CPU_KEYS):
            yield operator


def _power_of_number(_operator: Any, _kernel: Kernel, args: Any, kwargs: Any) -> torch.Tensor:
    """As torch's kernel does it, but for a mark on the base with which it cannot enter Python."""
    base, exponent = args
    dtype = torch.result_type(base, exponent)
    return torch.pow(exponent.new_full((), base, dtype=dtype), exponent, **kwargs)


def _reads_its_size_back(operator: Any, kwargs: dict[str, Any]) -> bool:
    # Indexing does so only through `nonzero`, which is then computed although it is nested.
    return (
        torch.Tag.dynamic_output_shape in operator.tags
        and operator is not torch.ops.aten.index.Tensor
        and not operator._schema.is_mutable
        and kwargs.get("output_size") is None
    )


def _fill(operator: Any, result: Any, values: Any) -> Any:
    """Write the CPU's `values` into the tensors of the CUDA kernel's `result`."""
    if isinstance(result, tuple | list):
        pairs = zip(result, values, strict=True)
        return type(result)(_fill(operator, output, value) for output, value in pairs)
    if values is None or result is None:
        return result
    if not isinstance(result, torch.Tensor):
        return values
    target = stub.on_cpu(result)
    if not target.numel() or target.data_ptr() == values.data_ptr():  # it has worked in place
        return result
    if not values.numel() and target.is_floating_point():  # only CUDA's own backward pass reads it
        values = torch.full_like(target, torch.nan)
    if target.numel() != values.numel():
        raise NotImplementedError(
            f"The null GPU cannot compute {operator}: on CUDA it has a result of shape "
            f"{tuple(target.shape)}, and on a CPU of {tuple(values.shape)}. Use --values small."
        )
    target.copy_(values.reshape(target.shape))
    return result
