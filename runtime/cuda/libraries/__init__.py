"""NVIDIA's optional libraries. Each is tried against our own kernel before use, and that kernel is its fallback."""
