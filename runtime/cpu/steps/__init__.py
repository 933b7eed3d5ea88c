"""Turns primitives into kernel calls. Nothing here needs a compiler.

``maps``, ``reductions``, ``products``, ``convolutions`` and ``winograd`` each add the calls for one kind of node to a
``schedule``. They choose among loop orders and tile shapes by rough counts of cycles, and never by timing.
"""
