"""The instruction set and a tape's plain data. It imports nothing else of tapegraph.

``native`` and ``dart`` declare the opcodes, one class each, on the base in ``instruction``. ``codec`` turns them into
bytes and back, and each lowers itself to ``primitives``. ``tape_data`` is what a file holds.
"""
