"""ONNX import and export. Only ``importer`` and ``exporter`` may be imported without the ``onnx`` package.

``translation`` records a model's nodes with the functions in the ``read_`` modules. ``writing`` turns a program's
commands into nodes with those in the ``write_`` modules.
"""
