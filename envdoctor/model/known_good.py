"""What an image should hold, and the machine that it is judged for."""

__all__: list[str] = []
