import secrets

import psycopg
import pytest
import trustme

from tests.servers import Postgres
from tests.vidima.processes.conftest import journal  # noqa: F401
from tests.vidima.production.proxy import HOST
from tests.vidima.production.servers import PgBouncer, RabbitMQ


@pytest.fixture
def production(installation):
    installation.environment |= {"ALLOWED_HOSTS": HOST, "SECRET_KEY": secrets.token_hex(32)}
    return installation


@pytest.fixture
def rabbitmq(installation):
    """The installation's broker."""
    authority, folder = trustme.CA(), installation.directory / "rabbitmq"
    folder.mkdir()
    authority.cert_pem.write_to_path(installation.directory / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    with RabbitMQ(folder, folder / "server.pem") as broker:
        installation.environment["CELERY_BROKER_URL"] = broker.url
        yield broker


@pytest.fixture
def pgbouncer(installation):
    """The installation's way to its database. Nothing tells Vidima so, and the database is not in UTC."""
    with Postgres() as server:
        with psycopg.connect(server.url, autocommit=True) as database:
            database.execute("ALTER DATABASE postgres SET timezone = 'Asia/Kathmandu'")
        with PgBouncer(server.url) as pooler:
            installation.environment["DATABASE_URL"] = pooler.url
            yield pooler
