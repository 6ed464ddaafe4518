#!/usr/bin/env bash
# Put Kubernetes' programs, and stand-ins for the Dockerfiles' base images, under build/kubernetes.
# It needs root, apt-get and micromamba, and installs nothing on the machine itself.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD out=$PWD/build/kubernetes
pip="$root/.venv/bin/pip --quiet --disable-pip-version-check"
rm -rf "$out"
mkdir -p "$out/packages"
cd "$out"

micromamba create --quiet --yes --prefix ./conda --channel conda-forge \
  kubernetes-server=1.34.3 kubernetes-client=1.34.3 coredns=1.8.4 &
programs=$!
apt-get update -qq
(cd packages && apt-get download -qq containerd containernetworking-plugins debootstrap netavark runc)
for package in packages/*.deb; do dpkg --extract "$package" debian; done
$pip install --target kubeflow kubeflow==0.5.0

# base NAME SUITE PYTHON PACKAGES REQUIREMENT...: a Debian whose pip looks only at its own wheels.
base() {
  DEBOOTSTRAP_DIR=debian/usr/share/debootstrap debian/usr/sbin/debootstrap \
    --variant=minbase --include="python-is-python3,$4" "$2" "$1" >"$1.log"
  rm "$1"/var/cache/apt/archives/*.deb
  $pip download --dest "$1/wheels" --only-binary :all: --python-version "$3" hatchling "${@:5}"
  printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$1/etc/pip.conf"
}
ours=$(sed -n '/^dependencies/,/^]/s/ *"\(.*\)",/\1/p' "$root/pyproject.toml")
base python trixie 3.13 python3-venv $ours aetcd &
python=$!
# This one is like an image that a user trains with already. nginx and systemd are for the tests.
tested=$(grep -oE '(accelerate|torch|transformers)==[0-9.]+",$' "$root/pyproject.toml" | tr -d '",')
base torch bookworm 3.11 python3-pip,nginx-light,systemd $ours $tested
env --ignore-environment "$(command -v chroot)" torch \
  /usr/bin/pip --quiet install --no-warn-script-location --break-system-packages --no-cache-dir $tested
rm torch/wheels/torch-*
wait $programs
wait $python
micromamba create --quiet --yes --prefix ./buildah --channel conda-forge buildah=1.43.0
touch installed
