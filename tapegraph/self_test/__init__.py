"""Tries a device's kernels against the reference, for a GPU's first session and for ``tapegraph devices --check``.

``trials`` holds the small programs, and ``comparison`` runs them. ``trust`` remembers which GPUs have passed, and
``versions`` describes the software for a bug report.
"""
