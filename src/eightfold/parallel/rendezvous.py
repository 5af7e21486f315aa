"""The rendezvous: a key-value store in rank 0's process, where ranks find each other. It holds only text."""

import socket
import time
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple

from torch._C._distributed_c10d import TCPStore

from eightfold.console import notice
from eightfold.errors import EightfoldError

JOIN_SECONDS = 600.0  # how long to wait for a rank or a machine to connect
POLL_SECONDS = 0.2
_DNS_RETRY_SECONDS = 1.0

CLOSED = "closed"  # the stop reason of a normal shutdown

# Keys in the store.
MACHINES_JOINED = "machines/joined"
MACHINES_LEFT = "machines/left"
_STOP_REASON = "stop reason"

Store = Any  # a TCPStore, whose type stubs lack most of its methods


class Rendezvous(NamedTuple):
    address: str
    port: int
    timeout: float  # seconds for which a rank may be silent

    def __str__(self) -> str:
        return f"{self.address}:{self.port}"

    @property
    def on_loopback(self) -> bool:
        """Only for a rendezvous that `host` returned, whose address is numeric."""
        return ip_address(self.address).is_loopback

    def host(self) -> tuple["Rendezvous", Store]:
        """Starts the store, listening on this address only. Also returns the address and port that it got."""
        try:
            # Debian's /etc/hosts gives a machine's own name a loopback address, perhaps beside a real one.
            address = min(self._resolve(), key=_is_local_only)
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, self.port), family=family)
        except OSError as error:
            raise EightfoldError(
                f"Cannot listen on {self}: {error.strerror}. master_addr must be an address of the machine "
                "with node_rank 0, and master_port a free port."
            ) from error
        address, port = listener.getsockname()[:2]
        rendezvous = self._replace(address=address, port=port)
        store = rendezvous.connect(is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        return rendezvous, store

    def connect(self, **options: Any) -> Store:
        return TCPStore(self.address, self.port, timeout=timedelta(seconds=self.timeout), **options)

    def own_address(self) -> str:
        """The address from which this machine reaches the rendezvous. Waits until rank 0 listens there."""
        deadline = time.monotonic() + JOIN_SECONDS
        while True:
            try:
                self._resolve()
                with socket.create_connection((self.address, self.port), timeout=5) as connection:
                    return str(connection.getsockname()[0])
            except OSError as error:
                if time.monotonic() > deadline:
                    raise EightfoldError(
                        f"Cannot reach the machine with node_rank 0 at {self}: {error.strerror or error}. "
                        "Start it with the same master_port, and its IP address as master_addr."
                    ) from error
            time.sleep(POLL_SECONDS)

    def _resolve(self) -> list[str]:
        """Waits until the name has addresses: a cluster may publish it only after its machine has started."""
        deadline = time.monotonic() + JOIN_SECONDS
        announced = False
        while True:
            try:
                found = socket.getaddrinfo(self.address, self.port, type=socket.SOCK_STREAM)
                return [str(socket_address[0]) for *_, socket_address in found]
            except socket.gaierror as error:
                if time.monotonic() > deadline:
                    raise
                if not announced:
                    notice(
                        f"master_addr {self.address!r} does not resolve yet ({error.strerror}). "
                        f"Retrying for {JOIN_SECONDS:g} s."
                    )
                    announced = True
            time.sleep(_DNS_RETRY_SECONDS)


def _is_local_only(address: str) -> bool:
    return ip_address(address).is_loopback or ip_address(address).is_link_local


def heartbeat_key(rank: int) -> str:
    return f"heartbeat/{rank}"


def set_stop_reason(store: Store, reason: str) -> str:
    """Asks all ranks to stop. Keeps and returns the first reason, since later failures follow from it."""
    return str(store.compare_set(_STOP_REASON, "", reason).decode())


def get_stop_reason(store: Store) -> str | None:
    return store.get(_STOP_REASON).decode() if store.check([_STOP_REASON]) else None
