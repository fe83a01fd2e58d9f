"""Users keep layouts and specs in files of their own, which must survive a move of ours."""

import pickle
import pickletools
import typing

import pytest

import parallel_state as ps
from parallel_state._sharding import cut, equal_shares


@pytest.mark.parametrize(
    "value", [ps.Layout(8, tp=2, ep=2), cut((8, 4), 0, equal_shares(2, 2, 2, 1))]
)
def test_a_pickle_names_no_private_module(value):
    data = pickle.dumps(value)
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("parallel_state")] == ["parallel_state"]
    assert vars(pickle.loads(data)) == vars(value)
    assert typing.get_type_hints(type(value))
