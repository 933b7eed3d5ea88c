"""The CPU back end: a replay is one native call.

``planning`` and ``steps`` choose tiles and tasks, and describe each step in the structures of ``arguments``. ``table``
lays those out in memory, and the ``thread_pool`` runs through them. A step's kernel is in ``loops``, which computes
addresses, and calls code from ``vector`` for the arithmetic. ``loader`` compiles and caches both, and ``stored``
puts steps into the form that the plan cache holds.
"""
