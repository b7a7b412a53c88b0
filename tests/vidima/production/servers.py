"""The servers that only `--all-services` starts. Each has its own folder and loopback ports."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.servers import accepts_connections, free_port, wait_until
from tests.services import PGBOUNCER, RABBITMQ

RABBITMQ_CONFIG = """[{{rabbit, [
    {{tcp_listeners, [{{"127.0.0.1", {port}}}]}},
    {{ssl_listeners, [{{"127.0.0.1", {tls_port}}}]}},
    {{ssl_options, [{{certfile, "{certificate}"}}, {{keyfile, "{certificate}"}}]}},
    {{consumer_timeout, {timeout_ms}}},
    {{channel_tick_interval, 500}}
]}}].
"""
# A few connections, given out in turn, so that a client's next transaction is nearly always on another.
PGBOUNCER_CONFIG = """[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = {size}
min_pool_size = {size}
server_round_robin = 1
max_client_conn = 500
"""


class RabbitMQ:
    """`certificate` is a file that also holds its key, for `tls_url`."""

    def __init__(self, directory, certificate):
        self._directory, self._certificate = directory, certificate
        self._port, self._tls_port, self._mapper_port = free_port(), free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self._port}//"
        self.tls_url = f"amqps://guest:guest@127.0.0.1:{self._tls_port}//"
        self._environment = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(directory),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._mapper_port),
            "RABBITMQ_NODENAME": "vidima@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONF_ENV_FILE": str(directory / "none"),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "logs"),
        }

    def start(self, *, consumer_timeout=1800):
        ports = {"port": self._port, "tls_port": self._tls_port}
        config = RABBITMQ_CONFIG.format(**ports, certificate=self._certificate, timeout_ms=consumer_timeout * 1000)
        (self._directory / "rabbitmq.config").write_text(config)
        self._process = self._spawn(RABBITMQ)
        wait_until(lambda: accepts_connections(self._tls_port) and accepts_connections(self._port), "RabbitMQ")

    def send_signal(self, signum):
        os.killpg(self._process.pid, signum)

    def stop(self):
        """A crash, in which its queues are lost too."""
        with suppress(ProcessLookupError):
            self.send_signal(signal.SIGKILL)
        self._process.wait()
        wait_until(lambda: not accepts_connections(self._port), "RabbitMQ to end")
        shutil.rmtree(self._directory / "data", ignore_errors=True)

    @property
    def log(self):
        return "".join(file.read_text() for file in self._directory.glob("logs/*.log"))

    def __enter__(self):
        self._mapper = self._spawn("epmd")  # or Erlang would start one that outlives the test
        wait_until(lambda: accepts_connections(self._mapper_port), "Erlang's port mapper")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._mapper.kill()
        self._mapper.wait()

    def _spawn(self, program):
        options = {"cwd": self._directory, "env": self._environment, "start_new_session": True}
        return subprocess.Popen([program], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)


class PgBouncer:
    """In transaction mode, in front of the database at `direct_url`. It refuses to run as root."""

    SIZE = 4

    def __init__(self, direct_url):
        self.direct_url, self._port = direct_url, free_port()
        self.url = urlsplit(direct_url)._replace(netloc=f"postgres@127.0.0.1:{self._port}").geturl()

    def start(self):
        user = "postgres" if os.geteuid() == 0 else None
        command = [PGBOUNCER, "--quiet", "pgbouncer.ini"]
        self._process = subprocess.Popen(command, cwd=self._folder, user=user)
        wait_until(lambda: accepts_connections(self._port), "PgBouncer")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="vidima-pgbouncer-"))
        self._folder.chmod(0o755)
        config = PGBOUNCER_CONFIG.format(server_port=urlsplit(self.direct_url).port, port=self._port, size=self.SIZE)
        (self._folder / "pgbouncer.ini").write_text(config)
        (self._folder / "users.txt").write_text('"postgres" ""\n')
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)
