"""All that talks to the CUDA driver.

A process has one ``context`` for each GPU, and a session has a ``stream`` in it. ``replay`` captures a plan as a graph
on that stream, and ``device`` joins them into a back end. Importing any of these needs the CUDA packages.
"""
