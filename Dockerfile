# Every dependency has wheels for x86-64 and arm64, so the base needs no compiler.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY . /source
RUN python -m venv /opt/earmesh && /opt/earmesh/bin/pip install --no-cache-dir "/source[all]"

FROM ${BASE}
# PortAudio is needed only by a node that captures from a real sound card.
ARG PORTAUDIO=
RUN if [ -n "$PORTAUDIO" ]; then \
        apt-get update && apt-get install -y --no-install-recommends libportaudio2 \
        && rm -r /var/lib/apt/lists; \
    fi
RUN useradd --uid 10001 --home-dir /data earmesh && install -d -o earmesh -m 700 /data
COPY --from=build /opt/earmesh /opt/earmesh
ENV PATH=/opt/earmesh/bin:$PATH
USER 10001
WORKDIR /data
ENTRYPOINT ["earmesh"]
