"""What a pasted listing says."""

__all__: list[str] = []
