"""The jobs of benchmarks/gpu.py. They import CUDA and PyTorch only when they run, which is in a child process."""
