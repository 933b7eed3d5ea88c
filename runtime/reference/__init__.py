"""The reference back end: plain NumPy, with nothing fused.

``primitives`` defines what each node means. It shares no planning with the back ends that are tested against it.
"""
