from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu import Connection, Queue


@pytest.fixture
def connect(tmp_path):
    return lambda: Connection(
        transport="vidima.processes.file_transport:Transport", transport_options={"folder": str(tmp_path)}
    )


def publish(connect, queue, bodies):
    with connect() as connection:
        for body in bodies:
            connection.Producer().publish(body, routing_key=queue)


def drain(connect, queues=("q",), on_body=lambda body: None):
    bodies = []

    def receive(body, message):
        bodies.append(body)
        message.ack()
        on_body(body)

    with (
        connect() as connection,
        connection.Consumer([Queue(name) for name in queues], callbacks=[receive]),
        pytest.raises(TimeoutError),
    ):
        while True:
            connection.drain_events(timeout=0)
    return bodies


def test_messages_come_oldest_first(connect):
    publish(connect, "q", range(50))
    assert drain(connect) == list(range(50))


def test_each_message_reaches_one_reader_while_others_write(connect):
    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(publish, connect, "q", range(start, start + 100)) for start in (0, 100, 200)]
        readers = [pool.submit(drain, connect) for _ in range(20)]
    for writer in writers:
        writer.result()
    assert sorted([body for reader in readers for body in reader.result()] + drain(connect)) == list(range(300))


@pytest.mark.parametrize("content", [b"", b'{"body": "e', b"\xff\xfe", b"[]", b"{}", b"null", b'{"properties": 1}'])
def test_an_unreadable_file_is_set_aside(connect, tmp_path, content):
    publish(connect, "q", ["good"])
    (tmp_path / "q" / "0.json").write_bytes(content)
    assert drain(connect) == ["good"]
    assert [path.name for path in (tmp_path / "q").iterdir()] == ["0.unreadable"]


def test_a_backlog_does_not_hold_up_another_queue(connect):
    publish(connect, "bulk", range(100))
    bodies = drain(connect, ["bulk", "q"], on_body=lambda body: body == 10 and publish(connect, "q", ["urgent"]))
    assert bodies.index("urgent") == 11
