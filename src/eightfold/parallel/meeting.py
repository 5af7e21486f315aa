"""Where ranks find each other: a key-value store in rank 0's process, which holds nothing but text."""

import socket
import time
from datetime import timedelta
from typing import Any, NamedTuple

from torch._C._distributed_c10d import TCPStore

from eightfold.errors import EightfoldError

PATIENCE = 600.0  # seconds for a process, or a machine, to turn up
TICK = 0.2  # seconds between looks at the store
CLOSED = "closed"  # the end that is no failure
_END = "end"


class Meeting(NamedTuple):
    address: str
    port: int
    timeout: float  # seconds for which a rank may be silent

    def __str__(self) -> str:
        return f"{self.address}:{self.port}"

    def host(self) -> tuple["Meeting", Any]:
        """Listens on its own address alone. Returns itself with the port that it got, and the store."""
        try:
            family = socket.getaddrinfo(self.address, self.port, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((self.address, self.port), family=family)
        except OSError as error:
            raise EightfoldError(
                f"Cannot listen on {self}: {error.strerror}. master_addr must be an address of the machine "
                "with node_rank 0, and master_port a free port."
            ) from error
        meeting = self._replace(address=listener.getsockname()[0], port=listener.getsockname()[1])
        return meeting, meeting.connect(
            is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def connect(self, **options: Any) -> Any:
        return TCPStore(self.address, self.port, timeout=timedelta(seconds=self.timeout), **options)

    def own_address(self) -> str:
        """This machine's address on the way to the meeting. It waits until somebody listens there."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                with socket.create_connection((self.address, self.port), timeout=5) as connection:
                    return str(connection.getsockname()[0])
            except OSError as error:
                if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                    raise EightfoldError(
                        f"Cannot reach the machine with node_rank 0 at {self}: {error.strerror or error}. "
                        "Start it with the same master_addr and master_port."
                    ) from error
            time.sleep(TICK)


def declare_end(store: Any, reason: str) -> str:
    """The first reason counts, and is returned: later ones are its echoes."""
    return str(store.compare_set(_END, "", reason).decode())


def declared_end(store: Any) -> str | None:
    return store.get(_END).decode() if store.check([_END]) else None
