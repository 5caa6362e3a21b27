"""What start-up tells the operator once it has verified what is in use."""

from atom_plugin.errors import AtomError
from atom_plugin.hosts.seams import Host
from atom_plugin.log import logger


def require_ours(role: str, in_use: type, ours: type) -> None:
    """Both hosts log a plugin's failure and go on with their own code: this catches that."""
    if not issubclass(in_use, ours):
        name = f"{in_use.__module__}.{in_use.__qualname__}"
        raise AtomError(f"the plugin was asked for, but the {role} in use is {name}")


def announce(
    host: Host,
    backend: str = "host",
    isa: str = "host",
    model: str = "host",
    scheduler: str | None = None,
) -> None:
    """Log the `atom: active` line, which operators and scripts look for."""
    host.warn_if_untested()
    line = f"host={host.package}-{host.version} backend={backend} isa={isa} model={model}"
    logger.info("atom: active %s%s", line, f" scheduler={scheduler}" if scheduler else "")


def warn_of_fallback(architecture: str) -> None:
    logger.warning(
        "atom: we have no %s, so the host's own model serves it, with our attention and sampling."
        " It is slower, and not batch-invariant.",
        architecture,
    )
