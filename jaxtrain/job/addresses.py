"""Where a job's sockets listen. JAX does not authenticate peers, so none listens on more than the job named."""

import errno
import ipaddress
import os
import socket
import time

from jaxtrain.errors import InputError
from jaxtrain.job import launchers
from jaxtrain.job.launchers import Process

BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"
ADVICE = "Set JAXTRAIN_COORDINATOR (or --coordinator) for every process to"


def coordinator_of(process: Process) -> str:
    """`localhost` may stand for two addresses, of which a container often lacks one."""
    host, port = process.address
    return launchers.with_port("127.0.0.1" if host == "localhost" else host, port)


def listening_address(process: Process, patience_s: float) -> str:
    """Rank 0's HOST:PORT, once it is known to be free. gRPC crashes on a taken port, or shares it in silence."""
    if given := os.environ.get(BIND_ADDRESS):
        return given
    # Kubernetes publishes a pod's name some time after the pod has started.
    deadline = time.monotonic() + patience_s * (launchers.scheduler(os.environ) == "Kubernetes")
    while not (own := _own_addresses(process)) and time.monotonic() < deadline:
        time.sleep(1)
    host, port = process.address
    if not own:
        raise InputError(
            f"the coordinator cannot listen on {process.coordinator}: {host} is no address of this host. {ADVICE} one "
            f"that is; or, if that address is forwarded here, set {BIND_ADDRESS} to the HOST:PORT where it arrives."
        )
    if all(map(_is_loopback, own)) and host not in ("localhost", *own) and process.local_count < process.count:
        raise InputError(
            f"the coordinator's name, {host}, is only {own[0]} on its own host, where no other host can reach it. "
            f"{ADVICE} ADDRESS:{port}, with the address that `getent hosts {host}` prints on another host; or to "
            f"localhost:{port}, if all run here."
        )
    return coordinator_of(process)


def facing_the_coordinator(process: Process) -> str | None:
    """This host's address on the way to the coordinator. None if that is loopback and others run elsewhere."""
    host, port = Process(coordinator=coordinator_of(process)).address
    for family, _, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex(address) == 0:  # This only looks up the route, and sends nothing.
                own = probe.getsockname()[0]
                return None if _is_loopback(own) and os.environ.get(BIND_ADDRESS) else own
    return None


def _own_addresses(process: Process) -> list[str]:
    """Those of the coordinator's that this host can listen on."""
    try:
        found = socket.getaddrinfo(*process.address, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    own = []
    for family, _, _, _, address in dict.fromkeys(found):
        try:
            socket.create_server(address, family=family).close()
            own.append(str(address[0]))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                cause = "the port is taken" if error.errno == errno.EADDRINUSE else "the port is reserved"
                raise InputError(
                    f"the coordinator cannot listen on {process.coordinator}: {cause}. {ADVICE} another port."
                ) from None
    return own


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
