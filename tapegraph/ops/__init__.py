"""The functions that users call on tensors, with a module for each family.

Each checks its arguments as PyTorch's namesake does, and records one or a few commands. Nothing is computed here.
"""
