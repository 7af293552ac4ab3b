"""The limit on how deep a varlink call may nest."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.service import varlink


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0


texts = st.text('[]{}"\\é', max_size=6)
documents = st.recursive(
    texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)
)


@given(documents, st.integers(0, 9))
def test_a_call_is_refused_exactly_when_it_nests_too_deep(document, more):
    for _ in range(more):
        document = [document]
    call = {"method": "a.B", "parameters": document}
    if depth(call) > varlink.DEEPEST_CALL:
        with pytest.raises(varlink.RefusedError):
            varlink.parse(json.dumps(call).encode())
    else:
        assert varlink.parse(json.dumps(call).encode()) == call
