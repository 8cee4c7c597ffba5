"""Some layers of another model's cache, for a drafter that reads their keys and adds none."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.cache.paged import PagedCache


class BorrowedCache(ModelCache):
    """A step sees the keys up to its own. So its position here is that of the last token that the owner has cached."""

    def __init__(self, layers: Sequence[PagedCache]) -> None:
        super().__init__(layers, is_users=layers[0].is_users)

    @property
    def length(self) -> int:
        return self.layers[0].length - 1

    def reserve(self, end: int, span: int) -> int:
        return sys.maxsize

    def commit(self, positions: int) -> None:
        pass

    @contextlib.contextmanager
    def restored_on_failure(self, span: int) -> Iterator[None]:
        yield
