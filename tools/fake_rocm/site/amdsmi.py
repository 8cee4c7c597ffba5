"""Stands in for AMD's management library, with four cards. It never starts a GPU."""

import os
from types import SimpleNamespace

AmdSmiException = RuntimeError
AmdSmiMemoryType = SimpleNamespace(VRAM=0)


def amdsmi_init() -> None:
    pass


def amdsmi_shut_down() -> None:
    pass


def amdsmi_get_processor_handles() -> list[int]:
    return [0, 1, 2, 3]


def amdsmi_get_gpu_asic_info(handle: int) -> dict[str, str]:
    return {"target_graphics_version": os.environ["FAKE_ROCM_ARCH"], "device_id": "0", "market_name": "Fake"}


def amdsmi_get_gpu_cache_info(handle: int) -> dict[str, list[dict[str, object]]]:
    """One arch lists no L3, because vLLM then takes another path."""
    kilobytes = {2: 4 << 10} if os.environ["FAKE_ROCM_ARCH"] == "gfx1151" else {2: 4 << 10, 3: 128 << 10}
    caches = (
        {"cache_level": level, "cache_size": size, "cache_properties": ["DATA_CACHE"]}
        for level, size in kilobytes.items()
    )
    return {"cache": list(caches)}


def amdsmi_get_gpu_device_uuid(handle: int) -> str:
    return f"fake-{handle}"


def amdsmi_get_gpu_memory_total(handle: int, kind: int) -> int:
    return 64 << 30


def amdsmi_topo_get_link_type(first: int, second: int) -> dict[str, int]:
    return {"hops": 1, "type": 0}


def amdsmi_topo_get_numa_node_number(handle: int) -> int:
    return 0
