"""One POST to a receiver. It goes only to an address that was checked, and follows no redirect."""

import socket
from collections.abc import Mapping
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any, NamedTuple

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, SSLError, TimeoutError
from urllib3.util import Url, parse_url

from workflow.config import config
from workflow.errors import Refused

TIMEOUT_SECONDS = 10
LOOPBACK = (ip_network("127.0.0.0/8"), ip_network("::1/128"))


class Outcome(NamedTuple):
    delivered: bool
    text: str  # never the URL or an exception's own words, either of which may hold a secret


def parse(url: str) -> Url:
    try:
        parts = parse_url(url)
    except LocationParseError:
        raise Refused("This is not a URL.") from None
    if parts.scheme not in ("http", "https") or not parts.host:
        raise Refused("The URL must start with https:// or http://, and name a host.")
    if parts.auth:
        raise Refused("Leave the user and password out of the URL. The signature tells the receiver who calls.")
    return parts


def post(url: str, body: bytes, headers: Mapping[str, str]) -> Outcome:
    try:
        status = _post(parse(url), body, headers)
    except Refused as refusal:
        return Outcome(False, str(refusal))
    except (socket.gaierror, UnicodeError):
        return Outcome(False, "The host's name could not be looked up.")
    except SSLError:
        return Outcome(False, "The TLS handshake failed, or the certificate is not trusted.")
    except TimeoutError:
        return Outcome(False, f"No answer in {TIMEOUT_SECONDS} seconds.")
    except (HTTPError, OSError):
        return Outcome(False, "The connection broke.")
    if 300 <= status < 400:
        return Outcome(False, f"HTTP {status}, a redirect, which is not followed")
    return Outcome(200 <= status < 300, f"HTTP {status}")


def _post(url: Url, body: bytes, headers: Mapping[str, str]) -> int:
    host = str(url.host).strip("[]")
    is_secure = url.scheme == "https"
    port = url.port or (443 if is_secure else 80)
    tls: dict[str, Any] = {"server_hostname": host, "assert_hostname": host} if is_secure else {}
    pool_type = urllib3.HTTPSConnectionPool if is_secure else urllib3.HTTPConnectionPool
    headers = {**headers, "Host": str(url.netloc), "Content-Type": "application/json", "User-Agent": "Vidima"}
    for address in _allowed_addresses(host, port):
        # To the address and not the name, which a second look-up might answer differently.
        with pool_type(address, port, timeout=TIMEOUT_SECONDS, retries=False, **tls) as pool:
            try:
                response = pool.urlopen("POST", url.request_uri, body, headers, redirect=False, preload_content=False)
            except NewConnectionError:
                continue
            response.close()
            return response.status
    raise Refused("The host took no connection.")


def _allowed_addresses(host: str, port: int) -> list[str]:
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if allowed := [address for address in found if _is_allowed(address)]:
        return allowed
    raise Refused(f"Not sent: {found[0]} is not a public address, and VIDIMA_WEBHOOK_NETWORKS does not list it.")


def _is_allowed(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    listed = (*config().webhook_networks, *(() if config().production else LOOPBACK))
    return address.is_global or any(address in network for network in listed)
