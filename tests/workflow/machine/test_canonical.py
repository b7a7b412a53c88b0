import json
from datetime import UTC, datetime
from uuid import UUID

import pytest
import rfc8785
from django.utils.safestring import SafeString
from hypothesis import given, settings
from hypothesis import strategies as st

from workflow.signing.canonical import canonical_metadata, canonical_record, compact

SCALARS = st.none() | st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.text()
KEYS = st.text(st.characters(max_codepoint=0xD7FF))
METADATA = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=12)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(METADATA)
def test_metadata_is_spelled_as_rfc_8785_spells_it(value):
    assert canonical_metadata(value) == canonical_record(value) == rfc8785.dumps(value)


@pytest.mark.parametrize("spell", [canonical_metadata, canonical_record])
def test_metadata_holds_no_floats(spell):
    with pytest.raises(ValueError, match="is a float"):
        spell({"settings": [1.0]})


def test_a_record_is_hashed_as_it_reads_back():
    data = {"z": (SafeString("text"), UUID(int=1)), "at": datetime(2026, 1, 2, tzinfo=UTC), "n": float("nan")}
    assert canonical_record(data) == canonical_metadata(json.loads(compact(data)))


def test_nan_does_not_verify_in_place_of_null():
    with pytest.raises(ValueError, match="not JSON compliant"):
        canonical_metadata(json.loads('{"passkey": NaN}'))
