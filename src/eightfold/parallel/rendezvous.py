"""Where ranks find each other: a key-value store in rank 0's process, which holds nothing but text."""

import socket
import time
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple

from torch._C._distributed_c10d import TCPStore

from eightfold.console import notice
from eightfold.errors import EightfoldError

JOIN_SECONDS = 600.0  # seconds for a process, or a machine, to turn up
POLL_SECONDS = 0.2  # seconds between looks at the store
CLOSED = "closed"  # the end that is no failure
_END = "end"
_DNS_RETRY_SECONDS = 1.0  # seconds between questions to the name server


class Rendezvous(NamedTuple):
    address: str
    port: int
    timeout: float  # seconds for which a rank may be silent

    def __str__(self) -> str:
        return f"{self.address}:{self.port}"

    @property
    def on_loopback(self) -> bool:
        """For the meeting that `host` returned, whose address is numeric."""
        return ip_address(self.address).is_loopback

    def host(self) -> tuple["Rendezvous", Any]:
        """Listens on its own address alone. Returns itself with the port that it got, and the store."""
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
        rendezvous = self._replace(address=listener.getsockname()[0], port=listener.getsockname()[1])
        return rendezvous, rendezvous.connect(
            is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def connect(self, **options: Any) -> Any:
        return TCPStore(self.address, self.port, timeout=timedelta(seconds=self.timeout), **options)

    def own_address(self) -> str:
        """This machine's address on the way to the meeting. It waits until somebody listens there."""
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


def set_stop_reason(store: Any, reason: str) -> str:
    """The first reason counts, and is returned: later ones are its echoes."""
    return str(store.compare_set(_END, "", reason).decode())


def get_stop_reason(store: Any) -> str | None:
    return store.get(_END).decode() if store.check([_END]) else None
