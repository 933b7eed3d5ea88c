"""What an importer of models needs, whatever the format. Nothing here imports another framework.

``values`` holds what is known at import, ``size_arithmetic`` calculates with it, and ``problems`` collects what stands
in a model's way. ``attention`` rewrites a recorded program: ``attention_patterns`` searches its ``dataflow``, and
``rerecording`` records it again.
"""
