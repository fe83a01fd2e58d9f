"""The attribute by which Megatron finds the gradients that it must sum over TP."""

import copy

import layers


def test_a_norm_without_a_group_keeps_its_mark_on_new_parameters():
    emptied = layers.LayerNorm(8, sequence_parallel=True, device="meta").to_empty(device="cpu")
    assigned = layers.LayerNorm(8, sequence_parallel=True)
    assigned.load_state_dict(layers.LayerNorm(8).state_dict(), assign=True)
    copied = copy.deepcopy(layers.LayerNorm(8, sequence_parallel=True))
    for norm in (emptied, assigned, copied):
        assert norm.weight.sequence_parallel and norm.bias.sequence_parallel
