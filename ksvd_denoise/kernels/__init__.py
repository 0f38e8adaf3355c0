"""Support for numba kernels: JIT decorators, the disk cache, SIMD intrinsics and linear algebra."""
