# The gateway and `sim`, without an engine. This file has not been built. From the repository's root:
#
#     docker build -f config/team/Dockerfile -t forebay .
#     docker run --network host --stop-timeout 160 -v /etc/forebay:/etc/forebay:ro \
#         -v forebay-state:/var/lib/forebay forebay

FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /src/
COPY gateway /src/gateway
COPY scheduler_bridge /src/scheduler_bridge
RUN pip install --no-cache-dir /src && useradd --create-home --uid 1000 forebay \
    && install -d -o forebay /var/lib/forebay

USER forebay
EXPOSE 8000
ENTRYPOINT ["forebay"]
CMD ["serve", "--config", "/etc/forebay/forebay.toml", "--state-dir", "/var/lib/forebay"]
