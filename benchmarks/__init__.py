"""Times our kernels, their peers and the memory limit on the GPU. docs/performance.md has the method."""
