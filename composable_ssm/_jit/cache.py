"""The disk cache of compiled kernels."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

from numba.core.caching import FunctionCache, IndexDataCacheFile


@cache
def hash_sources(directory: Path) -> int:
    """Return a checksum of the modules in ``directory`` and of the pipeline that compiles them."""
    paths = [*sorted(directory.glob("*.py")), *sorted(Path(__file__).parent.glob("*.py"))]
    return crc32(b"".join(path.read_bytes() for path in paths))


class KernelCache(FunctionCache):
    """numba's cache, in which a corrupt file is a cache miss and a failed write is ignored."""

    def _select_files(self, signature: Any, codegen: Any) -> None:
        """Use separate files for each signature and CPU.

        numba numbers the entries of a shared index without a lock, so processes that compile two
        signatures at once could each load the other's code.
        """
        checksum = crc32(repr((signature, codegen.magic_tuple())).encode())
        self._cache_file = IndexDataCacheFile(
            self._cache_path,
            f"{self._impl.filename_base}.{checksum:x}",
            self._impl.locator.get_source_stamp(),
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            self._select_files(sig, target_context.codegen())
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling corrupt bytes can raise any exception type
            try:
                self.flush()  # saving reads the index too, so replace it with an empty one
            except OSError:
                self.disable()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            self._select_files(sig, data.codegen)
            super().save_overload(sig, data)
