"""Shows that ``tg.from_torch`` is faithful, on published architectures. ``make zoo`` runs it."""
