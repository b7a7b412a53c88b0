import hashlib
import json
from zipfile import ZIP_DEFLATED, ZipFile

from audit.verifier.bundle import LISTED, MANIFEST, line_of
from workflow.signing.envelopes import sign, unverified_statement


def files_of(path):
    with ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, files, compression=ZIP_DEFLATED):
    with ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def signed_again(files, keys, **claims):
    listing = {name: {"size": len(files[name]), "sha256": hashlib.sha256(files[name]).hexdigest()} for name in LISTED}
    manifest = {**unverified_statement(json.loads(files[MANIFEST])), "files": listing, **claims}
    return {**files, MANIFEST: line_of(sign(manifest, keys))}
