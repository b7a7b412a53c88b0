"""The stored form of a file: a blob for each piece, and one that lists them after the file's SHA-256.

Each blob whose content has the file refers to that list, so the events that name those blobs commit to its bytes.
A thread stores a file once. A commit holds the digests of the pieces, and their bytes are read as they are written.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from uuid import UUID

from workflow.definition.attachments import Content
from workflow.errors import Unverified
from workflow.machine.blobs import BlobRecord, PartKind, Reference, new_blob, packed, parts_of, references_in


@dataclass(frozen=True)
class NewFile:
    content: Content
    listing: BlobRecord
    salts: dict[str, bytes]  # of its pieces in order, by digest

    @classmethod
    def of(cls, chain: UUID, content: Content) -> "NewFile":
        pieces = (new_blob(chain, piece) for piece in content.pieces())
        salts = {piece.digest: piece.salt for piece in pieces}
        listed = packed([content.sha256.encode(), *(Reference(PartKind.PIECE, digest) for digest in salts)])
        return cls(content, new_blob(chain, listed), salts)

    def blobs(self) -> Iterator[BlobRecord]:
        yield self.listing
        for (digest, salt), body in zip(self.salts.items(), self.content.pieces(), strict=True):
            yield BlobRecord(chain=self.listing.chain, digest=digest, salt=salt, body=body)


def referring_to(listings: list[str], blob: BlobRecord) -> BlobRecord:
    """The same content, in a blob that also refers to these files."""
    files = (Reference(PartKind.FILE, digest) for digest in listings)
    return new_blob(blob.chain, packed([*parts_of(blob.body), *files]), blob.salt)


def read_listing(body: bytes) -> tuple[str, list[str]]:
    """A file's SHA-256, and the digests of its pieces."""
    sha256, *rest = parts_of(body) or [b""]
    pieces = [part.digest for part in rest if isinstance(part, Reference) and part.kind == PartKind.PIECE]
    if not isinstance(sha256, bytes) or len(pieces) != len(rest):
        raise Unverified("a file's list of pieces is malformed")
    return sha256.decode(errors="replace"), pieces


def listed_files(named: Iterable[str], bodies: Mapping[str, bytes]) -> dict[str, str]:
    """By SHA-256, the list of each file that the named blobs refer to. `bodies` is as for `shared_by`."""
    references = {reference for digest in named for reference in references_in(bodies.get(digest, b""))}
    return {read_listing(bodies[digest])[0]: digest for kind, digest in references if kind == PartKind.FILE}
