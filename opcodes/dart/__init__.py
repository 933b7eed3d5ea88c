"""The opcodes of the Dart package flutter_ml, with a module for each family.

They keep that package's numbers, operands and arithmetic, quirks included, so that its tapes replay unchanged.
"""
