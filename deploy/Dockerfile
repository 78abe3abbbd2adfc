# From the project's root:
#   docker build -f deploy/Dockerfile --build-arg UID="$(id -u)" --build-arg GID="$(id -g)" -t artsync .
FROM python:3.15-slim

WORKDIR /src
COPY pyproject.toml README.md ./
COPY src ./src
RUN pip install --no-cache-dir '.[s3]'

# With your own ids, what artsync writes on a mounted volume stays yours.
ARG UID=1000
ARG GID=1000
RUN install -d -o "$UID" -g "$GID" /home/artsync /runs
USER $UID:$GID
ENV HOME=/home/artsync
WORKDIR /home/artsync

ENTRYPOINT ["artsync"]
CMD ["watch", "/runs"]
