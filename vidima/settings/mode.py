"""Whether this is production. Nobody has to remember to say so: giving the site a real name is enough."""

from collections.abc import Sequence

from workflow.config import config

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


def is_production(allowed_hosts: Sequence[str]) -> bool:
    if "production" in config().model_fields_set:
        return config().production
    return any(host not in LOOPBACK_NAMES and not host.endswith(".localhost") for host in allowed_hosts)
