"""Kernels that run on the Cube. Matmul and convolution describe themselves as products; one emitter tiles them."""
