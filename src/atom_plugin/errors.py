"""Errors whose message is meant for the operator."""


class AtomError(RuntimeError):
    """Start-up cannot go on. The message names the cause and, where there is one, the fix."""

    def __str__(self) -> str:
        return f"atom: {super().__str__()}"
