# Debian's etcd, for deploy/kubernetes/high-availability. Any image with `etcd` on its PATH will do.
#   docker build -f deploy/docker/etcd.Dockerfile -t localhost/meshcoord-etcd:dev deploy/docker

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-client etcd-server \
    && rm -r /var/lib/apt/lists/*
USER 10001
CMD ["etcd"]
