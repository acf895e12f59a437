"""Cases for channels, `select` and a group's limit."""

from concurrent.futures import CancelledError

from interleaving.workshop import Workshop
from runnext import Channel, ChannelClosed, select


def _left_in(channel):
    assert channel._senders.first is channel._receivers.first is None, "a waiter was left behind"
    channel.close()
    return list(channel)


def _all_at_once(stage, *bodies):
    with stage.exploring():
        for thread in [stage.spawn(body) for body in bodies]:
            thread.join()


def rendezvous(stage):
    channel = Channel()
    with stage.exploring():
        stage.spawn(channel.send, "a")
        got = channel.receive()
        stage.settle()
    assert [got, *_left_in(channel)] == ["a"], f"received {got}"


def stream_and_close(stage):
    channel, got = Channel(1), []

    def produce():
        for value in "abc":
            channel.send(value)
        channel.close()

    def consume():
        got.extend(channel)

    _all_at_once(stage, produce, consume)
    assert got == [*"abc"], f"received {got}"


def two_receivers(stage):
    channel, got = Channel(2), []
    for value in "ab":
        channel.send(value)

    def receive():
        got.append(channel.receive())

    _all_at_once(stage, receive, receive)
    assert sorted(got) == [*"ab"], f"received {got}"


def send_and_close(stage):
    channel, sent = Channel(), []

    def send():
        try:
            sent.append(channel.send("a"))
        except ChannelClosed:
            pass

    _all_at_once(stage, send, channel.close)
    assert not sent + _left_in(channel), "a value was sent to nobody"


def timeout_and_send(stage):
    channel, got = Channel(1), []

    def receive():
        try:
            got.append(channel.receive(timeout=1))
        except TimeoutError:
            pass

    stage.spawn(receive)
    stage.settle()
    with stage.exploring():
        stage.advance(1)
        channel.send("a")
        stage.settle()
    got += _left_in(channel)
    assert got == ["a"], f"received {got}"


def select_and_two_senders(stage):
    left, right, got = Channel(1), Channel(1), []
    stage.spawn(lambda: got.append(select(left, right)[1]))
    stage.settle()
    _all_at_once(stage, lambda: left.send("a"), lambda: right.send("b"))
    stage.settle()
    got += _left_in(left) + _left_in(right)
    assert sorted(got) == [*"ab"], f"received {got}"


def crossed_selects(stage):
    left, right, got = Channel(), Channel(), {}

    def one():
        got["one"] = select(left.sending("a"), right)

    def other():
        got["other"] = select(right.sending("b"), left)

    _all_at_once(stage, one, other)
    pairs = [{"one": (0, None), "other": (1, "a")}, {"one": (1, "b"), "other": (0, None)}]
    assert got in pairs, f"received {got}"
    assert not _left_in(left) + _left_in(right)


def _task_and_send(stage, way):
    shop, channel = Workshop(stage, 1), Channel()
    shop.warm_up(arm_monitor=True)
    future = shop.ex.submit(getattr(channel, way))
    with stage.exploring():
        stage.spawn(channel.send, "a")
        got = future.result()
        stage.settle()
    assert got == "a", f"received {got}"
    shop.finish("")


def park_and_send(stage):
    _task_and_send(stage, "areceive")


def suspend_and_send(stage):
    _task_and_send(stage, "receive")


def cancel_and_receive(stage):
    shop, channel = Workshop(stage, 1), Channel(1)
    shop.warm_up(arm_monitor=True)
    with shop.ex.group() as group:
        future = group.submit(channel.areceive)
        with stage.exploring():
            stage.spawn(group.cancel)
            stage.settle()
    assert future.cancelled()
    assert not _left_in(channel)
    shop.finish("")


def cancel_and_send(stage):
    shop, channel, got = Workshop(stage, 1), Channel(1), []
    with shop.ex.group() as group:
        future = group.submit(channel.areceive)
        stage.settle()
        _all_at_once(stage, lambda: channel.send("a"), group.cancel)
    try:
        got.append(future.result())
    except CancelledError:
        pass
    got += _left_in(channel)
    assert got == ["a"], f"received {got}"
    shop.finish("")


def finish_and_take_room(stage):
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    with shop.ex.group(limit=1) as group:
        first = group.submit(shop.costly, "a")
        with stage.exploring():
            group.submit(shop.costly, "b")
        assert first.done(), "the limit was exceeded"
    shop.finish("ab")


CASES = [
    rendezvous,
    stream_and_close,
    two_receivers,
    send_and_close,
    timeout_and_send,
    select_and_two_senders,
    crossed_selects,
    park_and_send,
    suspend_and_send,
    cancel_and_receive,
    cancel_and_send,
    finish_and_take_room,
]
