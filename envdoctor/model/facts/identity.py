"""Which image this is."""

__all__: list[str] = []
