"""The container: a zip of one JSON manifest, its arrays, and a checksum."""

import hashlib
import io
import json
import os
import re
import secrets
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import _limits
from .._types import Array

type PathLike = str | os.PathLike[str]

VERSION = 3
_HEADER = re.compile(rb'\{"format": "composable_ssm", "version": (\d+)')
_MEMBER_NAME_PATTERN = re.compile(r"manifest\.json|checksum|[0-9a-f]{16}\.npy")
# Bytes decompressed at a time while verifying the checksum.
_CHUNK_BYTES = 2**20
# The exceptions that zipfile and json raise for corrupt input.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    ValueError,
)


def compute_checksum(chunks: Iterable[bytes]) -> bytes:
    """Return the SHA-256 of the members' bytes, which must come in order of name."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest().encode()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode of ``source``, and its group and owner where this process may set them."""
    status = source.stat()
    if sys.platform != "win32":
        # Separate calls: any member of a group may set it, but only root may set the owner.
        for owner_id, group_id in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(destination, owner_id, group_id)
    destination.chmod(status.st_mode)


def write_archive(path: PathLike, content: Any, arrays: Mapping[str, bytes]) -> None:
    """Write the archive atomically, through a temporary file in the same directory."""
    manifest = {"format": "composable_ssm", "version": VERSION, "object": content}
    members = {**arrays, "manifest.json": json.dumps(manifest).encode()}
    members["checksum"] = compute_checksum(members[name] for name in sorted(members))
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}")
    try:
        with temporary_path.open("xb") as file:
            if target.is_file():
                _copy_permissions(target, temporary_path)
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for name, member in members.items():
                    archive.writestr(name, member)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def open_archive(path: PathLike) -> Iterator[tuple[int, Any, Callable[[str], Array]]]:
    """Verify an archive, and yield its version, its content and a function that loads arrays."""
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            with archive.open("manifest.json") as manifest:
                header = _HEADER.match(manifest.read(64))
            version = int(header[1]) if header else 0
            content = _read_verified_content(archive) if 0 < version <= VERSION else None
        except _CORRUPTION_ERRORS:
            version = 0
            content = None
        if version > VERSION:
            raise ValueError(
                f"{os.fspath(path)!r} has format version {version}, and this release reads up to "
                f"{VERSION}. Upgrade composable_ssm."
            )
        if content is None:
            raise ValueError(
                f"{os.fspath(path)!r} is not a valid composable_ssm file: it is truncated, edited "
                "or of another format. Use another copy."
            )
        yield version, content, lambda name: np.load(io.BytesIO(archive.read(name)))


def _read_verified_content(archive: zipfile.ZipFile) -> Any:
    """Return the manifest's object, or None if invalid. Verification streams in chunks."""
    for member in archive.infolist():
        if (
            not _MEMBER_NAME_PATTERN.fullmatch(member.filename)
            or member.file_size > 8 * _limits.MAX_FLOATS
        ):
            return None

    def read_chunks() -> Iterator[bytes]:
        for name in sorted(set(archive.namelist()) - {"checksum"}):
            with archive.open(name) as member:
                yield from iter(lambda: member.read(_CHUNK_BYTES), b"")

    with archive.open("checksum") as checksum_file:
        if checksum_file.read(65) != compute_checksum(read_chunks()):
            return None
    return json.loads(archive.read("manifest.json"))["object"]
