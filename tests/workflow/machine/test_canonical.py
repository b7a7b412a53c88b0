import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from workflow.signing.canonical import canonical_metadata

SCALARS = st.none() | st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.text()
KEYS = st.text(st.characters(max_codepoint=0xD7FF))
METADATA = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=12)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(METADATA)
def test_metadata_is_spelled_as_rfc_8785_spells_it(value):
    assert canonical_metadata(value) == rfc8785.dumps(value)


def test_metadata_holds_no_floats():
    with pytest.raises(ValueError, match="is a float"):
        canonical_metadata({"settings": [1.0]})
