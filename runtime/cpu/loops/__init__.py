"""The outer loops of the kernels, in Numba. They only compute addresses, so one copy serves every type and formula.

A kernel is called once for each task, with the address of its arguments. ``native`` gives it raw memory and calls.
"""
