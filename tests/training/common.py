"""A small GPT in float64, and its step in one process and on a layout."""

import torch

import layers
import parallel_state as ps
from layers._ops import gradient_of
from parallel_state._groups import single_rank_context
from parallel_state._groups.arguments import LAYOUT_ARGUMENTS
from parallel_state._sharding import localize

VOCAB, HIDDEN, LENGTH, SAMPLES = 11, 16, 8, 8
CLOSE = {"rtol": 1e-9, "atol": 1e-12}


def start(**sizes):
    """A layout of all ranks, which is then the current one."""
    names = {**LAYOUT_ARGUMENTS, "instances": "num_distributed_optimizer_instances"}
    ps.destroy_model_parallel()
    context = ps.initialize_model_parallel(**{names[axis]: size for axis, size in sizes.items()})
    ps.manual_seed(0)
    return context


def gpt(num_layers=2, **options):
    return layers.GPT(VOCAB, HIDDEN, num_layers, 4, **{"params_dtype": torch.float64, **options})


def chunks_of_gpt(num_layers=4, **options):
    context = ps.current()
    count = (context and context.layout.vpp) or 1
    return [gpt(num_layers, vp_stage=chunk, **options) for chunk in range(count)]


def place_in(axis):
    """This rank's index and the number of ranks."""
    context = ps.current()
    if context is None:
        return 0, 1
    return context.layout.index(context.rank, axis), context.layout.size(axis)


def tokens_of(seed, length=LENGTH, samples=SAMPLES):
    return torch.randint(
        VOCAB, (length + 1, samples), generator=torch.Generator().manual_seed(seed)
    )


def own_batch(seed):
    """This rank's inputs and targets."""
    replica, replicas = place_in("dp")
    tokens = tokens_of(seed).chunk(replicas, dim=1)[replica]
    return layers.split_sequence(tokens[:-1]), layers.split_sequence(tokens[1:])


def microbatches(seed, count):
    return [tensor.chunk(count, dim=1) for tensor in own_batch(seed)]


def mean_loss(logits, target):
    """This rank's term of the global batch's."""
    losses = layers.vocab_parallel_cross_entropy(logits, target, vocab_size=VOCAB)
    return losses.sum() / (LENGTH * SAMPLES)


def backward(model, seed=0):
    """Without a pipeline."""
    inputs, targets = own_batch(seed)
    mean_loss(model(inputs), targets).backward()


def parameters_of(chunks):
    return [parameter for chunk in chunks for parameter in chunk.parameters()]


def norm_of(model):
    return layers.clip_grad_norm_(model, float("inf"))


def whole_gradients(model):
    """On every rank, by name."""
    chunks = model if isinstance(model, list) else [model]
    weights = layers.full_state_dict(chunks)
    for parameter in parameters_of(chunks):
        grad = gradient_of(parameter)
        held, _ = localize(parameter.detach(), None)
        held.copy_(0 if grad is None else localize(grad, None)[0])
    gradients = layers.full_state_dict(chunks)
    layers.load_full_state_dict(chunks, weights)
    return gradients


def alone(function, *args, **kwargs):
    """What it gives in one process."""
    with ps.use(single_rank_context(ps.current())):
        ps.manual_seed(0)
        return function(*args, **kwargs)


def assert_as_alone(function, *args, **tolerances):
    """It gives under the current layout what it does in one process."""
    torch.testing.assert_close(function(*args), alone(function, *args), **(tolerances or CLOSE))


def relative_error(found, expected):
    """The largest of any matrix in two dictionaries, or NaN if one of them has a NaN."""
    pairs = ((found[name].double(), tensor.double()) for name, tensor in expected.items())
    errors = [
        0.0 if torch.equal(a, b) else float((a - b).norm() / b.norm())
        for a, b in pairs
        if b.dim() > 1
    ]
    return torch.tensor(errors, dtype=torch.float64).max().item()  # Python's max() skips a NaN
