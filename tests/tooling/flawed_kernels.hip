// One kernel for each thing that the audit must catch, and one that it must pass.
#define KERNEL(threads) extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(1, threads))) void

KERNEL(256) sound(float* out) { *out = 1; }
KERNEL(256) stub(float*) {}
KERNEL(64) low_bound(float* out) { *out = 1; }

KERNEL(256) traps(float* out) {
  if (*out) {
    __builtin_trap();
  }
  *out = 1;
}

KERNEL(256) much_lds(float* out) {
  __shared__ volatile float table[16000];
  *out = table[__builtin_amdgcn_workitem_id_x()];
}

KERNEL(256) scratch(float* out) {
  volatile float table[512];
  *out = table[__builtin_amdgcn_workitem_id_x()];
}

KERNEL(1024) spills(volatile float* out) {
  float held[300];
#pragma unroll
  for (int i = 0; i < 300; ++i) {
    held[i] = out[i];
  }
#pragma unroll
  for (int i = 0; i < 300; ++i) {
    out[i] = held[299 - i];
  }
}
