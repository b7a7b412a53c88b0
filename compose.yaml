# Untried: `docker compose config` accepts this file, but it has not been run. See docs/production.md.
name: vidima

x-vidima: &vidima
  build: .
  init: true
  restart: unless-stopped
  env_file: .env
  environment:
    ALLOWED_HOSTS: ${VIDIMA_DOMAIN:?Put VIDIMA_DOMAIN in .env}
    SECRET_KEY: ${SECRET_KEY:?Put SECRET_KEY in .env}
    DATABASE_URL: postgres://vidima:${POSTGRES_PASSWORD:?Put POSTGRES_PASSWORD in .env}@postgres/vidima
    CELERY_BROKER_URL: redis://redis/0
    VIDIMA_PROXY: "*" # no port of `web` is published, so requests come through the proxy alone
  volumes:
    - home:/data # holds the signing key: back it up with the database
    - ./flows:/flows:ro
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_started }

services:
  migrate:
    <<: *vidima
    command: migrate
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }

  web:
    <<: *vidima
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s

  worker:
    <<: *vidima
    command: worker
    stop_grace_period: 11m # a step in hand may take its whole timeout, which is 10 minutes by default

  sweeper:
    <<: *vidima
    command: sweeper

  proxy:
    image: caddy:2
    command: caddy reverse-proxy --from ${VIDIMA_DOMAIN} --to web:8000
    restart: unless-stopped
    ports: ["80:80", "443:443"]
    volumes: ["certificates:/data"]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: vidima
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=vidima]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    command: [redis-server, --save, ""] # messages only wake workers, so none needs keeping
    restart: unless-stopped

volumes:
  home:
  database:
  certificates:
