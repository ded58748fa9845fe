"""GLSL kernels, and the code that compiles, caches and reads them."""
