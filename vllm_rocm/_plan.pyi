class Arch:
    id: str
    family: str
    wave: int
    lds_bytes: int
    compute_units: int
    has_matrix: bool
    is_nvidia: bool
    def with_compute_units(self, count: int, /) -> Arch: ...

class Plan:
    kernel: str
    choice: int
    detail: str
    blocks: int
    slices: int
    threads: int
    lds_bytes: int
    workspace_bytes: int
    k_tile: int
    vector: int
    weights_a_round: int
    grid: tuple[int, int, int]

class KernelDemand:
    kernel: str
    threads: int
    lds_bytes: int

class AttentionTile:
    rows: int
    waves: int
    keys: int
    k_buffers: int
    lds_bytes: int
    k_pitch: int
    v_pitch: int

def archs() -> list[Arch]: ...
def demands(arch: Arch, /) -> list[KernelDemand]: ...
def dense_op_number(op: str, /) -> int: ...
def dense_refusal(op: str, arch: Arch, dtype: str, n: int, m: int, k: int, /) -> str | None: ...
def dense_plans(op: str, arch: Arch, dtype: str, n: int, m: int, k: int, /) -> list[Plan]: ...
def norm_plan(
    arch: Arch, mode: int, dtype: str, weight_dtype: str, rows: int, width: int, aligned: bool, /
) -> Plan: ...
def int4_plans(arch: Arch, dtype: str, n: int, m: int, k: int, group: int, alignment: int, /) -> list[Plan]: ...
def fp8_plans(arch: Arch, dtype: str, n: int, m: int, k: int, /) -> list[Plan]: ...
def is_int4_group(group: int, k: int, /) -> bool: ...
def attention_ladder(arch: Arch, head: int, /) -> list[AttentionTile]: ...
def fit_attention(arch: Arch, head: int, lds_limit: int, /) -> AttentionTile: ...
def prefill_kernel(dtype: str, fp8_cache: bool, head: int, keys: int, /) -> str: ...
def attention_plans(
    arch: Arch,
    dtype: str,
    fp8_cache: bool,
    head: int,
    q_heads: int,
    kv_heads: int,
    sequences: int,
    tokens: int,
    most_queries: int,
    most_keys: int,
    /,
) -> list[Plan]: ...
