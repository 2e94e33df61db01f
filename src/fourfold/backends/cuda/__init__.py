"""The captured plan on an NVIDIA GPU: Triton kernels, replayed as CUDA graphs."""
