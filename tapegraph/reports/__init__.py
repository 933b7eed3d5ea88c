"""What the commands tell people about a tape.

``cost``, ``memory`` and ``measure`` give a program's price, and ``roofline`` judges each kernel's ``work``.
``estimate`` predicts a replay's time from a ``calibration``.
``cost_tables``, ``timings``, ``trace`` and ``page`` draw them. ``contents`` and ``dot`` list a tape. ``watch``,
``difference`` and ``faults`` find the command that goes wrong.
"""
