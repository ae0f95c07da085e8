"""The check of network addresses that the service and the fleet share."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Tells whether a host is `localhost` or a loopback address. It looks no name up."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
