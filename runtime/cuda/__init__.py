"""The CUDA back end: a replay is one launch of a CUDA graph.

``planning`` chooses launches and needs no GPU. ``codegen`` turns each launch's kernel into machine code. ``driver``
owns the device's memory, streams and graphs, and ``libraries`` calls NVIDIA's libraries inside those graphs.
``specs`` is what they all agree on, and ``probe`` finds out whether CUDA is installed.
"""
