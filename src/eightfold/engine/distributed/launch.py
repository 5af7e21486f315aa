"""Starting the ranks of a tensor-parallel engine. Rank 0 is the engine's own process."""

import json
import socket
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from eightfold.config.compilation_config import CompilationSettings
from eightfold.config.engine_options import EngineOptions
from eightfold.console import notice, status
from eightfold.dispatch import Device
from eightfold.dispatch.hardware.cards import announce_device, find_device
from eightfold.dispatch.trial.pickling import pack_registered_kernels
from eightfold.engine.distributed.agreement import require_same_setup
from eightfold.engine.startup.model_spec import ModelSpec
from eightfold.errors import EightfoldError
from eightfold.parallel.backends import LOOPBACK
from eightfold.parallel.control_plane import ConnectedControlPlane, ControlPlane
from eightfold.parallel.follower import supervise_machine
from eightfold.parallel.leader import Leader
from eightfold.parallel.processes import RankProcesses
from eightfold.parallel.rendezvous import Rendezvous, Store


class RankArguments(NamedTuple):
    """What a follower rank gets from the process that starts it."""

    rendezvous: Rendezvous
    rank: int
    address: str  # of its machine
    model: str
    device: str
    kernels: bytes  # the user's registered kernels, pickled


def start_control_plane(spec: ModelSpec, options: EngineOptions) -> ControlPlane:
    return _start_leader(spec, options) if options.tensor_parallel_size > 1 else ControlPlane()


def _start_leader(spec: ModelSpec, options: EngineOptions) -> Leader:
    """Starts this machine's other ranks, and returns when the ranks of all machines are connected."""
    devices = local_devices(options, spec.device)
    spec.with_dummy_weights()  # rejects an impossible tensor_parallel_size before any process starts
    control = Leader(_rendezvous(options), options.tensor_parallel_size)
    try:
        control.store.set("options", json.dumps(vars(options), default=_as_json))
        _start_ranks(control.processes, control.rendezvous, control.rendezvous.address, options, devices)
        if options.nnodes > 1:
            notice(f"Waiting at {control.rendezvous} for {options.nnodes - 1} more machine(s).")
            if control.rendezvous.on_loopback:
                notice(
                    f"No other machine can reach this one: master_addr {options.master_addr!r} is the "
                    f"loopback address {control.rendezvous.address} here. On every machine, give "
                    "--master-addr this machine's IP address on their network."
                )
        join(control, spec, options, control.rendezvous.address)
    except BaseException as error:
        control.abort(error)
        raise
    return control


def follow(options: EngineOptions) -> None:
    """On a machine whose node_rank is above 0, runs its ranks until the engine closes or fails."""
    rendezvous = _rendezvous(options)
    notice(f"Joining the engine at {rendezvous} as node_rank {options.node_rank}.")

    def start(store: Store, processes: RankProcesses, address: str) -> None:
        leader_options = shared_options(store)
        for name in ("tensor_parallel_size", "nnodes"):
            own = getattr(options, name)
            wanted = getattr(leader_options, name)
            if own != wanted:
                raise EightfoldError(f"{name} is {own} here, but {wanted} on the machine with node_rank 0.")
        device = find_device(options.first_device)
        announce_device(device)
        devices = local_devices(options, device)
        _start_ranks(processes, rendezvous, address, options, devices)

    supervise_machine(rendezvous, options.node_rank, start)


def join(control: ConnectedControlPlane, spec: ModelSpec, options: EngineOptions, address: str) -> None:
    """Every rank calls this to connect to the others. `address` is that of its own machine."""
    require_same_setup(control, spec)
    device = spec.device
    device_id = torch.cuda.get_device_properties(device.torch).uuid if device.is_gpu else socket.gethostname()
    control.connect(device.torch, str(device_id), address, one_machine=options.nnodes == 1)
    if device.is_gpu and control.ranks_on_device > 1:
        notice("Ranks share a GPU, so they talk through host memory. That is for tests, and is slow.")


def shared_options(store: Store, **own: Any) -> EngineOptions:
    """Rank 0's options, which apply to all ranks, with the values in `own` replaced."""
    values = json.loads(store.get("options"))
    settings = CompilationSettings(*values["compilation_config"])
    settings = settings._replace(unfused=frozenset(settings.unfused))
    return replace(EngineOptions.from_keywords(**values | {"compilation_config": settings}), **own)


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, frozenset) else str(value)


def _rendezvous(options: EngineOptions) -> Rendezvous:
    if options.nnodes == 1:
        return Rendezvous(LOOPBACK, 0, options.distributed_timeout_seconds)
    return Rendezvous(options.master_addr, options.master_port, options.distributed_timeout_seconds)


def local_devices(options: EngineOptions, first: Device) -> list[str]:
    """The name of the device for each of this machine's ranks, replica by replica."""
    count = options.data_parallel_size * options.tensor_parallel_size // options.nnodes
    if "," in options.device:
        return [str(find_device(name).torch) for name in options.device.split(",")]
    if first.index is None:
        return [first.arch] * count
    present = torch.cuda.device_count()
    if first.index + count > present:
        sizes = f"tensor_parallel_size={options.tensor_parallel_size}"
        remedy = "Lower it, or add machines with --nnodes."
        if options.data_parallel_size > 1:
            sizes = f"data_parallel_size={options.data_parallel_size} with {sizes}"
            remedy = "Lower it, or let replicas share a GPU, as in --device cuda:0,cuda:0."
        raise EightfoldError(
            f"{sizes} needs {count} GPUs on this machine, from cuda:{first.index} on, but PyTorch sees "
            f"{present}. {remedy}"
        )
    return [f"cuda:{first.index + offset}" for offset in range(count)]


def replica_options(options: EngineOptions, replica: int) -> EngineOptions:
    """One replica's options: its own devices, and its share of the memory of a GPU that others use too."""
    if options.data_parallel_size == 1:
        return options
    first = find_device(options.first_device)
    devices = local_devices(options, first)
    if not first.is_gpu:
        return options.for_one_replica(devices[:1])
    ranks = options.tensor_parallel_size
    own = devices[replica * ranks : (replica + 1) * ranks]
    return replace(options.for_one_replica(own), gpu_memory_utilization=options.utilization_of(replica))


def _start_ranks(
    processes: RankProcesses, rendezvous: Rendezvous, address: str, options: EngineOptions, devices: list[str]
) -> None:
    status(f"This machine's ranks use {', '.join(devices)}.")
    kernels = pack_registered_kernels()
    threads = max(torch.get_num_threads() // len(devices), 1)
    for rank, device in enumerate(devices, options.node_rank * len(devices)):
        if rank > 0:
            arguments = RankArguments(rendezvous, rank, address, options.model, device, kernels)
            processes.start(rank, "eightfold.engine.distributed.worker", arguments, threads)
