#!/usr/bin/env bash
# Build the Dockerfiles in deploy/docker as they are, into a containerd's store: build/kubernetes/images.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/kubernetes
# buildah leaves mounts, and files in these folders, whatever it is told.
if [ "${1:-}" != fenced ]; then exec unshare --mount "$BASH" tests/kubernetes/build_images.sh fenced; fi
for folder in /run /var/cache /var/lib; do mount -t tmpfs tmpfs $folder; done

export BUILDAH_ISOLATION=chroot PATH=$out/buildah/bin:$PATH
export CONTAINERS_HELPER_BINARY_DIR=$out/debian/usr/lib/podman
buildah() { command buildah --root "$out/storage" --runroot /var/lib/buildah --storage-driver overlay "$@"; }
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/var/lib/policy.json
policy=--signature-policy=/var/lib/policy.json
# Its own defaults are higher, and a container may not be allowed to raise them.
limits="--ulimit nofile=$(ulimit -Hn) --ulimit nproc=4096"

stand_in() {
  buildah inspect --type image "$2" >/dev/null 2>&1 && return
  container=$(buildah from $policy scratch)
  buildah copy --quiet "$container" "$out/$1" /
  # The first also holds each pod's namespaces, for which it only has to stay alive.
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --cmd 'sleep infinity' "$container"
  buildah commit $policy --quiet --rm "$container" "$2"
}
save() {
  buildah push $policy --quiet "localhost/$1" "docker-archive:/dev/stdout:localhost/$1" |
    "$out/debian/usr/bin/ctr" --namespace k8s.io images import -
}
build() {
  buildah build $policy $limits --pull=never --network host --file "deploy/docker/$2" --tag "localhost/$1" "${@:3}"
  save "$1"
}

# Nodes share these files by hard links, which is much quicker than an import on each.
rm -rf "$out/images"
echo 'disabled_plugins = ["cri", "opt"]' >/run/containerd.toml
"$out/debian/usr/bin/containerd" --config /run/containerd.toml --root "$out/images" --log-level error &
trap "kill $!; wait $!" EXIT
stand_in python python:3.13-slim
stand_in torch torch:cpu
buildah tag python:3.13-slim debian:trixie-slim pause:dev
save pause:dev
build meshcoord-training:dev training.Dockerfile --build-arg BASE=torch:cpu . &
training=$!
build meshcoord:dev Dockerfile .
build meshcoord-etcd:dev etcd.Dockerfile deploy/docker
wait $training
buildah rmi --prune >/dev/null
