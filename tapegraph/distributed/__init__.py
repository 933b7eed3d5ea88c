"""Data-parallel training on MPI.

``rewriting`` and ``stages`` split a training program at the point where gradients must be summed over the ranks, once
``independence`` has shown that its examples do not mix. ``executor`` runs those stages, and ``ranks`` communicates.
"""
