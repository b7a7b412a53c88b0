"""Content that is split into parts reads back byte for byte, and each part is stored once."""

import base64
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from workflow.errors import Unverified
from workflow.machine.blobs import MARKER, MIN_LOOKUP_BYTES, BlobReader, BlobWriter, Listed, parts_of, shared_by


class Thread:
    def __init__(self, inputs=b"{}"):
        self.id, self.blobs = uuid4(), {}
        self.input_ref = self.put(self.writer.of_input(inputs))

    @property
    def writer(self):
        """A new one each time, as after a restart."""
        return BlobWriter(self.id, self)

    @property
    def bodies(self):
        return {digest: blob.body for digest, blob in self.blobs.items()}

    def put(self, blobs):
        assert sum(len(blob.body) for blob in blobs if blob.digest in self.blobs) < MIN_LOOKUP_BYTES
        self.blobs |= {blob.digest: blob for blob in blobs}
        return blobs[-1].digest

    def put_json(self, content):
        return self.put(self.writer.of_json(content, self.input_ref, min_bytes=256))

    def read(self, digest):
        return BlobReader(lambda _: self.bodies).read(digest)

    def salt_of(self, digest):
        return self.blobs[digest].salt

    def blobs_among(self, digests):
        return self.blobs.keys() & digests


long_texts = st.builds(str.__mul__, st.text(max_size=6) | st.text('Aa-_+/="\\', max_size=6), st.integers(1, 300))
files = st.builds(
    lambda encode, data: encode(data * 100).decode(),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
    st.binary(max_size=8),
)
values = st.recursive(
    long_texts | files | st.floats() | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(long_texts, inner, max_size=3),
    max_leaves=30,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(values.map(to_json) | long_texts.map(str.encode))
def test_any_content_reads_back_unchanged(content):
    thread = Thread(content)
    named = [thread.input_ref, thread.put_json(content), thread.put(thread.writer.of_reply(content, thread.input_ref))]
    assert [thread.read(digest) for digest in named] == [content] * 3
    assert {*named, *(digest for digest, _ in shared_by(named, thread.bodies))} == thread.blobs.keys()


@pytest.mark.parametrize("content", [b'[ "%b" ]', b'["\\u0041\\/%b"]', b'["\\ud800%b"]', b'say "%b" \\"'])
def test_json_that_is_spelled_another_way_keeps_its_spelling(content):
    thread, content = Thread(), content % (b"a text " * 100)
    assert thread.read(thread.put_json(content)) == content


def test_a_list_of_any_length_reads_back_and_adds_little_to_the_one_before():
    thread, items = Thread(), [to_json({"text": f"message {number} " * 10}) for number in range(150)]
    for length in range(len(items)):
        before = sum(map(len, thread.bodies.values()))
        listed = Listed(b"[", [to_json(f"turn {length}"), *items[:length]], b"]", leading=1)
        assert thread.read(thread.put(thread.writer.of_list(listed, thread.input_ref))) == listed.joined()
        assert sum(map(len, thread.bodies.values())) - before < 2500


def test_a_file_is_its_own_bytes_even_if_it_looks_like_a_list_of_parts():
    data = MARKER + to_json([{"content": "0" * 64}] * 10)
    content = to_json({"base64": base64.b64encode(data).decode()})
    thread = Thread(content)
    ((digest, _),) = shared_by([thread.input_ref], thread.bodies)
    assert (thread.bodies[digest], thread.read(thread.input_ref)) == (data, content)


def test_no_digest_shows_that_content_is_equal_across_threads_or_events():
    one, other, content = Thread(), Thread(), to_json({"text": "a secret " * 100})
    assert one.put_json(content) != one.put_json(content)
    other.put_json(content)
    assert not one.blobs.keys() & other.blobs.keys()


@pytest.mark.parametrize("listed", [b"", b"7", b"[7]", b'[{"zip": "a"}]', b'[{"text": "a", "base64": "b"}]'])
def test_a_malformed_list_of_parts_is_refused(listed):
    with pytest.raises(Unverified, match="malformed"):
        parts_of(MARKER + listed)
