"""Builds a kernel's machine code. It needs NVIDIA's compiler, but no GPU.

``toolchain`` compiles the templates, which are Numba-CUDA functions, to PTX. ``inlining`` replaces their placeholders
with the PTX that ``formula_code`` generates for each formula, ``joining`` makes one kernel of several, and
``compiler`` assembles and caches the result.
"""
