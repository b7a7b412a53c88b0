# Untried: this image has not been built or run. docs/production.md says what has been.
FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/vidima && /opt/vidima/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
# git is for workspaces; pg_dump and pg_restore are for `vidima backup` and `vidima restore`.
RUN apt-get update && apt-get install -y --no-install-recommends git postgresql-client && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/vidima /opt/vidima
RUN useradd --uid 10001 --create-home vidima && install -d -o vidima -g vidima -m 700 /data
USER vidima
WORKDIR /flows
ENV PATH=/opt/vidima/bin:$PATH PYTHONUNBUFFERED=1 VIDIMA_HOME=/data VIDIMA_PRODUCTION=1
EXPOSE 8000
ENTRYPOINT ["vidima"]
CMD ["web", "--host", "0.0.0.0"]
