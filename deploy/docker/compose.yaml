# Two coordinators on one etcd, to try failover on one machine.
#   export MESHCOORD_TOKEN=$(coordinator token) ETCD_IMAGE=...
#   docker compose -f deploy/docker/compose.yaml up --build
#   meshrun --coordinator localhost:29400,localhost:29410 train.py

x-coordinator: &coordinator
  build:
    context: ../..
    dockerfile: deploy/docker/Dockerfile
  environment:
    MESHCOORD_TOKEN: ${MESHCOORD_TOKEN:?}
  depends_on: [etcd]
  restart: unless-stopped

services:
  etcd:
    image: ${ETCD_IMAGE:?an image of etcd 3.4 or later}
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: ["etcd:/data"]
    restart: unless-stopped
  first:
    <<: *coordinator
    command: [serve, "--listen=0.0.0.0:29400", "--advertise=localhost:29400", "--store=etcd://etcd:2379"]
    ports: ["127.0.0.1:29400:29400"]
  second:
    <<: *coordinator
    command: [serve, "--listen=0.0.0.0:29400", "--advertise=localhost:29410", "--store=etcd://etcd:2379"]
    ports: ["127.0.0.1:29410:29400"]

volumes:
  etcd:
