"""Verifies, lowers, plans and replays programs. Only the back ends import a compiler.

``verifier`` decodes a program and ``graph`` lowers it. ``plan`` runs the passes (``dead_code``, ``rounding``,
``fusion``, ``row_fusion``, ``aliasing``), has a back end select its steps through ``selection``, and places their
buffers with ``arena``. Under a ``memory_limit`` it searches for a plan that fits, with ``recompute``, which weighs
nodes by ``node_work``. ``checker`` and ``printer`` are for work on those passes. ``executor`` holds a session's
tensors, gets its plans from ``plan_cache``, keeps them in ``kept_plans``, and runs them on a back end: ``reference``,
``cpu`` or ``cuda``.
"""
