"""Errors whose message is meant for the operator."""


class AtomError(RuntimeError):
    """Start-up cannot go on. `fix` says what to do, unless `cause` already does."""

    fix: str | None = None

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix or self.fix

    def __str__(self) -> str:
        return f"atom: {self.cause}" + (f". To fix it, {self.fix}" if self.fix else "")


class ConfigError(AtomError):
    """A model's config is malformed, or asks for what we do not implement."""

    fix = "correct the config or its override, or serve this model without the plugin"


class CheckpointError(AtomError):
    """A model's files are damaged, or do not match its config."""

    fix = "download or export the checkpoint again"
