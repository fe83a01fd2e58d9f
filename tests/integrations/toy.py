"""A small GPT and its data, trained in one process as the reference for other engines."""

import torch

import layers
import parallel_state as ps

VOCABULARY, SEQUENCE, BATCH, STEPS = 31, 8, 4, 3
MAX_NORM = 0.5


def model():
    ps.manual_seed(0)
    return layers.GPT(VOCABULARY, 16, 2, 2, sequence_parallel=True)


def optimizer(module):
    # Unlike Adam, it shows a gradient that is off by a factor.
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def batch(step):
    """This rank's tokens and targets."""
    text = torch.randint(
        VOCABULARY, (SEQUENCE + 1, BATCH), generator=torch.Generator().manual_seed(step)
    )
    context = ps.current()
    if context is not None:
        text = text.chunk(context.layout.dp, 1)[ps.get_data_parallel_rank()]
    return layers.split_sequence(text[:-1]), layers.split_sequence(text[1:])


def train_in_one_process(max_norm=None):
    """The weights after all steps."""
    with ps.use(None):
        gpt = model()
        sgd = optimizer(gpt)
        for step in range(STEPS):
            tokens, target = batch(step)
            gpt.loss(gpt(tokens), target).mean().backward()
            if max_norm is not None:
                assert torch.nn.utils.clip_grad_norm_(gpt.parameters(), max_norm) > max_norm
            sgd.step()
            sgd.zero_grad()
    return {name: parameter.detach() for name, parameter in gpt.named_parameters()}
