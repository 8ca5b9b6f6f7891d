# Corral's server, for the CPU. docs/install.md says how to run it.
FROM debian:bookworm-slim

# The engine needs libgomp. The first start fetches a compiler, for the CPU that it runs on.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /usr/src/corral/
COPY src /usr/src/corral/src
RUN python3 -m venv /opt/corral \
    && /opt/corral/bin/pip install --no-cache-dir \
        --constraint /usr/src/corral/constraints.txt /usr/src/corral \
    && useradd --uid 1000 --home-dir /data --no-create-home corral \
    && install --directory --owner corral --group corral /data

USER 1000:1000
ENV PATH=/opt/corral/bin:$PATH HOME=/data CORRAL_HOME=/data CORRAL_HOST=0.0.0.0
WORKDIR /data
VOLUME /data
EXPOSE 11434
ENTRYPOINT ["corral"]
CMD ["serve"]
