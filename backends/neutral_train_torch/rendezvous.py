"""Finds the store through which the ranks meet."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from neutral_train.backend.contracts import Launch
from neutral_train.errors import DistributedError, UsageError

_USUAL_PORT = 29500
_NUM_PORTS = 10
_SECONDS_FOR_AN_ANSWER = 2.0
_LOOPBACK = ("127.0.0.1", "localhost")


def open_store(launch: Launch, timeout: float, any_port: bool) -> Store:
    address = launch.address or ("127.0.0.1" if launch.local_size == launch.world_size else None)
    if address is None:
        raise UsageError(
            "The ranks do not know where to meet: set MASTER_ADDR to the host of rank 0, and "
            "MASTER_PORT to a free port there."
        )
    if address in _LOOPBACK and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    port, patience = launch.port or _USUAL_PORT, timedelta(seconds=timeout)
    ports = range(port, min(port + _NUM_PORTS, 65536) if any_port else port + 1)
    job = f"neutral_train/{port}/{launch.world_size}/{os.environ.get('SLURM_JOB_ID')}"
    store: Store
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = TCPStore(address, port, timeout=patience)
    elif launch.rank == 0:
        store = _serve(address, ports, patience)
        store.set(job, "")
    elif any_port:
        store = _find(address, ports, job, launch.rank, timeout)
        store.set_timeout(patience)
    else:
        store = TCPStore(address, port, timeout=patience)
    return _gather_ranks(PrefixStore("neutral_train", store), launch, timeout)


def _gather_ranks(store: Store, launch: Launch, timeout: float) -> Store:
    """Wait for every rank, and return a part of the store that is new to this attempt.

    torchrun's store outlives a restart, and holds the addresses of the ranks that died. So each
    rank asks under a random name, and rank 0 answers with its own.
    """
    name, deadline = os.urandom(8).hex(), time.monotonic() + timeout
    store.set(f"asks/{launch.rank}", name)
    absent, prefix = list(range(launch.world_size)), None
    while absent:
        if launch.rank == 0:
            for rank in absent:
                if store.check([f"asks/{rank}"]):
                    store.set(f"answers/{store.get(f'asks/{rank}').decode()}", name)
        if prefix is None and store.check([f"answers/{name}"]):
            prefix = store.get(f"answers/{name}").decode()
            store.set(f"{prefix}/here/{launch.rank}", "")
        absent = [rank for rank in absent if not store.check([f"{prefix}/here/{rank}"])]
        if absent and time.monotonic() > deadline:
            raise DistributedError(
                f"Rank {launch.rank} waited {timeout:.0f} s for these ranks to start: "
                f"{absent if prefix else [0]}. Check that they run, and can reach MASTER_ADDR."
            )
        time.sleep(0.02)
    return PrefixStore(str(prefix), store)


def _serve(address: str, ports: range, patience: timedelta) -> TCPStore:
    for port in ports:
        try:
            listener = _listen(address, port)
        except OSError:
            continue
        return TCPStore(
            address, port, is_master=True, timeout=patience, master_listen_fd=listener.detach()
        )
    raise UsageError(
        f"Rank 0 cannot listen on port {ports[0]}: it is busy. Set another MASTER_PORT, or call "
        "nt.init_distributed(auto=True)."
    )


def _listen(address: str, port: int) -> socket.socket:
    if address in _LOOPBACK:
        return socket.create_server(("127.0.0.1", port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _find(address: str, ports: range, job: str, rank: int, timeout: float) -> TCPStore:
    """Rank 0 took the first free port. Only its store has this job, with this rank unclaimed."""
    found: list[TCPStore] = []

    def ask(port: int) -> None:
        with suppress(OSError, RuntimeError):
            socket.create_connection((address, port), _SECONDS_FOR_AN_ANSWER).close()
            store = TCPStore(address, port, timeout=timedelta(seconds=_SECONDS_FOR_AN_ANSWER))
            if store.check([job]) and store.add(f"{job}/claims/{rank}", 1) == 1:
                found.append(store)

    # In threads, because a program that never answers would hold the store's client for good.
    asking: dict[int, threading.Thread] = {}
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        for port in ports:
            if port not in asking or not asking[port].is_alive():
                asking[port] = threading.Thread(target=ask, args=(port,), daemon=True)
                asking[port].start()
                asking[port].join(0.2)
            if found:
                return found[0]
        time.sleep(0.2)
    raise DistributedError(
        f"Rank {rank} looked {timeout:.0f} s for rank 0 on ports {ports[0]} to {ports[-1]} of "
        f"{address}. Check that it runs, and that MASTER_ADDR is its host."
    )
