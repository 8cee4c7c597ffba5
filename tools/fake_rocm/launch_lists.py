"""Lets a test see which of our kernels ran in a worker, which may be another process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools import fake_rocm
from vllm_rocm._runtime import library


@contextmanager
def listing_launches(rank: int, stage: str = fake_rocm.MODEL) -> Iterator[None]:
    folder = os.environ.get(fake_rocm.LAUNCHES)
    if not folder:
        yield
        return
    with library.launches() as launches:
        yield
    with (Path(folder) / f"{stage}{rank}.txt").open("a") as file:
        file.writelines({f"{launch.kernel}\n" for launch in launches})
