"""One module for each subcommand, with a Click command named ``command``.

Each parses its options and calls into the library. Only the one that is asked for is imported.
"""
