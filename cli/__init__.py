"""The ``tapegraph`` command.

``main`` finds the subcommands in ``commands``. The other modules hold what they share: options, the reading of inputs,
and output.
"""
