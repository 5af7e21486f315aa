"""How NCCL is started, and how its watchdog is kept out of graph captures. NCCL is a stand-in here."""

import os
import threading
from contextlib import closing, nullcontext
from unittest import mock

import pytest
import torch

from eightfold import EightfoldError
from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.shapes import Shape
from eightfold.parallel import backends
from eightfold.parallel.backends import LOOPBACK, GlooGroup, NcclGroup
from eightfold.parallel.leader import Leader
from eightfold.parallel.rendezvous import Rendezvous

CUDA = torch.device("cuda:0")
SHAPE = Shape.uniform(1)


@pytest.fixture
def nccl(monkeypatch):
    """The backend that each NcclGroup gets."""
    backend = mock.Mock(**{"rank.return_value": 0, "size.return_value": 1})
    monkeypatch.setattr(backends._c10d, "ProcessGroupNCCL", mock.Mock(return_value=backend), raising=False)
    monkeypatch.setattr(backends, "_nccl_groups", set())
    monkeypatch.setattr(backends, "_NCCL_CONFIG_FILES", ())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("NCCL_CONF_FILE", raising=False)
    return backend


@pytest.fixture
def leader():
    """Of one rank, with the shortest distributed_timeout_seconds."""
    with closing(Leader(Rendezvous(LOOPBACK, 0, timeout=1), size=1)) as leader:
        yield leader


@pytest.mark.parametrize(
    ("variable", "config", "one_machine", "expected"),
    [
        (None, "#NCCL_SOCKET_IFNAME=eth0", True, "lo"),
        ("eth1", "", True, "eth1"),
        (None, "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=eth0\n", True, None),
        (None, "", False, None),
    ],
)
def test_the_users_interface_wins(variable, config, one_machine, expected, nccl, monkeypatch, tmp_path):
    (tmp_path / "nccl.conf").write_text(config)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    if variable:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", variable)
    seen = []
    nccl.eager_connect_single_device = lambda _: seen.append(os.environ.get("NCCL_SOCKET_IFNAME"))
    NcclGroup(None, 0, 1, CUDA, one_machine).open()
    assert seen == [expected]
    assert os.environ.get("NCCL_SOCKET_IFNAME") == variable


def test_a_start_may_outlast_the_limit_of_a_step(nccl, leader):
    nccl.eager_connect_single_device = lambda _: threading.Event().wait(2.5)
    leader.connect(CUDA, "card", LOOPBACK, one_machine=True)
    leader.open()
    with pytest.raises(EightfoldError, match="made no progress for 1 s"), leader.watchdog():
        leader._stopped.wait()


def test_a_start_that_is_stuck_meets_its_own_limit(nccl, leader, monkeypatch):
    aborted = threading.Event()
    nccl.abort = aborted.set
    nccl.eager_connect_single_device = lambda _: aborted.wait()
    monkeypatch.setattr(NcclGroup, "start_seconds", 2)
    leader.connect(CUDA, "card", LOOPBACK, one_machine=True)
    with pytest.raises(EightfoldError, match=r"NCCL has not started after 2 s.*NCCL_P2P_DISABLE"):
        leader.open()


@pytest.mark.parametrize(
    ("hip", "expected"),
    [("7.1", ["forward", "drain", "capture", "forward"]), (None, ["forward", "capture", "forward"])],
)
def test_rocms_watchdog_is_drained_between_warm_up_and_capture(hip, expected, nccl, monkeypatch):
    events = []
    cuda = mock.MagicMock()
    cuda.CUDAGraph().capture_begin = lambda *_, **__: events.append("capture")
    group = NcclGroup(None, 0, 1, CUDA)
    monkeypatch.setattr(group, "drain_watchdog", lambda: events.append("drain"))
    monkeypatch.setattr(torch.version, "hip", hip)
    with mock.patch.object(torch, "cuda", cuda):
        Graphs().capture([SHAPE], lambda _: events.append("forward"))
    assert events == expected


def test_draining_reaches_the_backend(nccl, leader):
    """gloo has no watchdog, and its refusal shows that PyTorch passed the call on."""
    group = NcclGroup(None, 0, 1, CUDA)
    group._backend = GlooGroup(leader.store, 0, 1, timeout=60)._backend
    with pytest.raises(RuntimeError, match="supports waitForPendingWorks, but got gloo"):
        group.drain_watchdog()


def test_a_real_watchdog_drains_and_the_group_still_works(gpu):
    with closing(Leader(Rendezvous(LOOPBACK, 0, timeout=60), size=1)) as leader:
        leader.connect(gpu.torch, "card", LOOPBACK, one_machine=True)
        leader.open()
        values = leader.group.all_reduce(torch.ones(8, device=gpu.torch))
        leader.group.drain_watchdog()
        assert leader.group.all_reduce(values).tolist() == [1] * 8
