"""Imports PyTorch modules. Only ``importer`` can be loaded without PyTorch.

``exporting`` traces a module on its ``examples`` into a graph of ATen operators. Meanwhile ``watching`` notes what that
graph would not show, and keeps ``whole_layers`` from being taken apart. ``decomposing`` rewrites the operators that
``table`` has no rule for, some by our own ``definitions``, and ``size_one`` tries the graph where a free size is 1.
``weights`` makes the tape's tensors, and ``walking`` records the graph, with ``aliases`` for views and in-place
operators and ``symbols`` for sizes. ``translation`` runs these steps in order.
"""
