"""Counts in messages."""


def counted(count: int, noun: str) -> str:
    """`1 patient`, `2 patients`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
