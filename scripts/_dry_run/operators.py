"""Computing the values of torch's CUDA operators on the CPU.

Each operator runs twice. Its CUDA kernel makes its checks, its allocations and its launches, which
do nothing. Then its CPU kernel, or one of `counterparts`, computes the result over the same bytes.

The CUDA kernels are replaced in the dispatcher. A dispatch mode would hold for one thread only,
and would change the paths that autograd, checkpoints and compilers take.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from .._user_script import current_line
from . import stub
from .command_log import CommandLog
from .costs import cost_of
from .counterparts import COUNTERPARTS
from .randomness import Philox

Kernel = Callable[[], object]  # an operator's original kernel, bound to the call's arguments
Args = tuple[object, ...]
Kwargs = dict[str, object]
Replacement = Callable[[OpOverload, Kernel, Args, Kwargs], object]

_MOST_SMALL_FLOATS = 2**10  # enough for losses, norms and scales
_MOST_SMALL_INTEGERS = 2**20  # for tokens, their experts, and counts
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
_SET_VALUES = ("copy_", "fill_", "masked_fill_")  # with which a script asks for an infinity
_MOST_EXPERTS = 2**10
# The operators with which a router may choose, and the position of their `dim` in the schema.
_CHOOSERS = {"topk": 2, "sort": 1, "max": 1, "argmax": 1}


def is_computed(dtype: torch.dtype, count: int) -> bool:
    """Whether the values of a tensor with `count` elements are computed, and not guessed."""
    if stub.COMPUTES_ALL:
        return True
    if dtype == torch.uint8:
        return count <= _MOST_SMALL_BYTES
    return count <= (_MOST_SMALL_FLOATS if dtype.is_floating_point else _MOST_SMALL_INTEGERS)


def are_computed(value: object) -> bool:
    """Whether the values of all the CUDA tensors in `value` are computed."""
    if isinstance(value, torch.Tensor):
        return not value.is_cuda or is_computed(value.dtype, value.numel())
    return not isinstance(value, stub.SEQUENCES) or all(map(are_computed, value))


def operators_with_kernel(namespace: str, key: str) -> list[OpOverload]:
    """The operators of `namespace` that have a kernel of their own for the dispatch key `key`."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    prefix = f"{namespace}::"
    return [torch._library.utils.lookup_op(name) for name in names if name.startswith(prefix)]


def replace_kernel(
    library: torch.library.Library, operator: OpOverload, key: str, run: Replacement
) -> None:
    """Have `run(operator, kernel, args, kwargs)` called in place of the operator's `kernel`."""
    original = torch.library.get_kernel(operator, key)

    def call(keys: torch.DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        def kernel() -> object:
            passable = _without_numbers(operator, args, partial(_placeholder, args))
            return original.call_boxed(keys, *passable, **kwargs)

        return run(operator, kernel, args, kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl(operator, torch.compiler.disable(call), key, with_keyset=True)


def _placeholder(args: Args, number: complex) -> torch.Tensor:
    # This dtype leaves the result's unchanged, and the kernel does not read the value.
    dtype = torch.result_type(stub.tensors_in(args)[0], number)
    return torch.ones((), dtype=dtype, device="cpu")


def _without_numbers(
    operator: OpOverload, args: Args, as_tensor: Callable[[complex], torch.Tensor]
) -> Args:
    """`args` with a tensor for each number that stands where the operator takes a tensor.

    In `x * 2`, C++ makes a tensor of the 2. Python gets the number, and cannot pass it on.
    """
    for position in _positions_of_tensors(operator):
        if position < len(args) and isinstance(value := args[position], int | float | complex):
            with stub.plain_torch():
                args = (*args[:position], as_tensor(value), *args[position + 1 :])
    return args


@cache
def _positions_of_tensors(operator: OpOverload) -> list[int]:
    kinds = (str(argument.type) for argument in operator._schema.arguments)
    return [place for place, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]")]


def _exact_tensor(number: complex) -> torch.Tensor:
    return torch.from_numpy(np.array(number))


class Operators:
    """Replaces each CUDA kernel by one that also computes or guesses its results.

    Args:
        before_use: Called before the current stream reads or writes memory.
        routers: It gets the lines at which experts are chosen from scores that are not computed.
    """

    def __init__(self, before_use: Callable[[], None], log: CommandLog, routers: set[str]) -> None:
        self._before_use = before_use
        self._log = log
        self._has_guessed = False
        self._routers = routers
        self._library = torch.library.Library("aten", "IMPL")
        for operator in _operators_with_values():
            name = operator.overloadpacket.__name__
            if name in _ALLOCATIONS:
                if not stub.COMPUTES_ALL:  # a kernel that is not computed may be meant to fill it
                    replace_kernel(self._library, operator, "CUDA", self._run_and_guess)
                continue
            run: Replacement = self._run_and_balance if name in _CHOOSERS else self._run
            if operator in (torch.ops.aten.pow.Scalar, torch.ops.aten.pow.Scalar_out):
                run = _power_of_number
            replace_kernel(self._library, operator, "CUDA", partial(self._logged, name, run))

    def _logged(
        self,
        name: str,
        run: Replacement,
        operator: OpOverload,
        kernel: Kernel,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        call = partial(run, operator, kernel, args, kwargs)
        return self._log.run(name, call, partial(cost_of, operator, args, kwargs))

    def _run(self, operator: OpOverload, kernel: Kernel, args: Args, kwargs: Kwargs) -> object:
        if not are_computed([args, *kwargs.values()]):
            self._has_guessed = True
            return self._guess(operator, kernel())
        if _reads_its_size_back(operator, kwargs):
            return self._run_on_cpu_alone(operator, args, kwargs)
        with stub.in_operator() as is_nested:
            if is_nested:  # the outer operator's values are all that count
                return kernel()
            philox = Philox.before(operator, args, kwargs)
            result = kernel()
        if not are_computed(result):
            return self._guess(operator, result)
        try:
            with stub.plain_torch():
                values = self._compute(operator, args, kwargs, philox)
                if self._has_guessed and operator.overloadpacket.__name__ not in _SET_VALUES:
                    _make_finite(values)
                return _fill(operator, result, values)
        except (RuntimeError, IndexError):
            if stub.COMPUTES_ALL:
                raise
            return self._guess(operator, result)  # such as an index that was itself a guess

    def _compute(
        self, operator: OpOverload, args: Args, kwargs: Kwargs, philox: Philox | None = None
    ) -> object:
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

    def _run_on_cpu_alone(self, operator: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Skip a CUDA kernel that would read back its result's size, which nothing has written."""
        torch.cuda.current_stream().synchronize()
        device = stub.tensors_in(args)[0].device
        with stub.plain_torch():
            values = self._compute(operator, args, kwargs)
            outputs = [torch.empty_like(x, device=device) for x in stub.tensors_in(values)]
            result = tuple(outputs) if isinstance(values, tuple) else outputs[0]
            return _fill(operator, result, values)

    def _run_and_guess(self, operator: OpOverload, kernel: Kernel, *_arguments: object) -> object:
        result = kernel()
        with self._log.off_the_clock:  # a real GPU's allocation fills nothing
            return self._guess(operator, result)

    def _run_and_balance(
        self, operator: OpOverload, kernel: Kernel, args: Any, kwargs: Kwargs
    ) -> object:
        """If it may be a router's choice, give all experts the same load.

        Guessed indices would send every token to the first expert, whose rank would then seem full.
        """
        result = self._run(operator, kernel, args, kwargs)
        scores, chosen = args[0], stub.tensors_in(result)[-1]
        position = _CHOOSERS[operator.overloadpacket.__name__]
        dim = args[position] if position < len(args) else kwargs.get("dim", -1)
        is_choice = scores.is_floating_point() and chosen.dtype == torch.int64 and scores.dim() > 1
        if not is_choice or are_computed(scores) or dim not in (-1, scores.dim() - 1):
            return result
        experts = scores.shape[-1]
        tokens = scores.numel() // experts
        if experts <= _MOST_EXPERTS and tokens <= min(chosen.numel(), _MOST_SMALL_INTEGERS):
            self._routers.add(str(current_line()))
            self._before_use()
            with stub.plain_torch():  # each token's choice starts one further on than the last's
                rankings = np.arange(tokens)[:, None] + np.arange(chosen.numel() // tokens)
                stub.on_cpu(chosen).copy_(torch.from_numpy(rankings % experts).view(chosen.shape))
        return result

    def _guess(self, operator: OpOverload, result: object) -> object:
        """Fill the new small tensors in `result`: floats with 1, `all` with true, others with 0."""
        for output in stub.tensors_in(result):
            count = output.numel()
            if (
                count
                and is_computed(output.dtype, count)
                and _makes_new(operator)
                and output.is_cuda
            ):
                self._before_use()
                is_one = output.is_floating_point() or operator.overloadpacket is torch.ops.aten.all
                stub.fill(output, is_one)
        return result


@cache
def _makes_new(operator: OpOverload) -> bool:
    return not operator._schema.is_mutable


def _operators_with_values() -> Iterator[OpOverload]:
    """The CUDA operators to compute. The others launch no kernel, or get the stub's error."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # `copy_` has one kernel for all devices.
    for operator in [*operators_with_kernel("aten", "CUDA"), torch.ops.aten.copy_.default]:
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            continue
        if operator.overloadpacket.__name__ in _WRITE_NO_VALUES:
            continue
        if operator in COUNTERPARTS or any(has_kernel(operator.name(), key) for key in _CPU_KEYS):
            yield operator


def _power_of_number(
    _operator: OpOverload, _kernel: Kernel, args: Any, kwargs: Any
) -> torch.Tensor:
    """`2 ** x` as torch computes it, but with an ordinary tensor as the base.

    Torch's own kernel marks the base as a wrapped number, which cannot enter Python.
    """
    base, exponent = args
    dtype = torch.result_type(base, exponent)
    return torch.pow(exponent.new_full((), base, dtype=dtype), exponent, **kwargs)


def _reads_its_size_back(operator: OpOverload, kwargs: Kwargs) -> bool:
    # Indexing does so only through `nonzero`, which is then computed although it is nested.
    return (
        torch.Tag.dynamic_output_shape in operator.tags
        and operator is not torch.ops.aten.index.Tensor
        and not operator._schema.is_mutable
        and kwargs.get("output_size") is None
    )


def _make_finite(values: object) -> None:
    """Arithmetic on guesses may overflow, and a script would then skip its steps, or give up."""
    for x in stub.tensors_in(values):
        if x.is_floating_point() and x.element_size() > 1:
            x.nan_to_num_(1.0, 1.0, 1.0)


def _fill(operator: OpOverload, result: object, values: Any) -> object:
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
