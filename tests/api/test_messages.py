"""The channel between the engine's process and its parent."""

from multiprocessing import Pipe

from eightfold.api.messages import Channel


def test_a_channel_is_closed_when_close_returns_even_if_its_peer_does_not_read():
    """If another thread closed it later, that would race with whoever stops the process."""
    ours, theirs = Pipe()
    with theirs:
        channel = Channel(ours)
        channel.send(bytes(2**24))
        channel.close()
        assert ours.closed
        channel.close()
