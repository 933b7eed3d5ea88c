"""Our own opcodes, numbered from 4096 on, with a module for each family.

They take N-d tensors and follow PyTorch's rules. A released opcode never changes: a new rule gets a new number.
"""
