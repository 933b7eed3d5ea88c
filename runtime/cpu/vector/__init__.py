"""Generates the innermost loops as portable LLVM vector code.

``formulas`` applies a formula to a rectangle, ``tiles`` holds the micro-kernels of products, ``transforms`` Winograd's
transforms, and ``moves`` transposes and scatters. All write their code through ``emitter``.
"""
