"""Reads and writes files: tapes, arrays, weights and photographs.

``tape_file`` and ``header`` implement docs/format.md. ``atomic`` makes every write whole or not at all.
"""
