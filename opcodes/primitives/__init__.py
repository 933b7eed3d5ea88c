"""The intermediate representation: the few operations that back ends implement.

``nodes`` defines them, over the strided views of ``view``. Their element-wise work is written as an ``expr`` and
flattened into a ``formula``. Opcodes add nodes through ``builder`` and ``lowering``, and ``windows``, ``maxima``,
``resampling``, ``recurrence`` and ``cells`` hold the lowerings that several opcodes share. ``attention`` has the
composite nodes. ``patterns`` lets planning do repeated work once.
"""
