#!/usr/bin/env bash
# The first process of one node, in namespaces of its own. cluster.py has filled its folder.
# usage: node.sh FOLDER IP
set -euo pipefail
cd "$1"
name=${PWD##*/}
hostname "$name"

# Whatever these programs write by a fixed path must land in this folder, or in memory.
mount -t tmpfs tmpfs /run
for private in lib log; do
  mkdir -p $private
  mount --bind $private /var/$private
done
mount --bind resolv.conf /etc/resolv.conf

# Only containerd's databases are ever changed in place.
if [ ! -e lib/containerd ]; then
  cp --archive --link "$IMAGES" lib/containerd
  (cd "$IMAGES" && cp --parents --remove-destination ./*/*.db "$OLDPWD/lib/containerd")
fi

# In a new cgroup namespace, these show only what is below this node's own cgroup.
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  [ -n "$controllers" ] || continue
  options=$controllers
  if [[ $controllers == name=* ]]; then options=none,$controllers; fi
  mount --mkdir -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${controllers#name=}"
done </proc/self/cgroup

# The kubelet insists on these values, and the real files hold for the whole machine.
pretend() {
  echo "$2" >"/run/${1##*/}"
  mount --bind "/run/${1##*/}" "/proc/sys/$1"
}
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
mount --make-rshared /
sysctl --quiet net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

containerd --config containerd.toml &>>containerd.log &
for _ in {1..300}; do [ -S /run/containerd/containerd.sock ] || sleep 0.1; done
kubelet --config kubelet.json --kubeconfig "$KUBECONFIG" --node-ip "$2" &>>kubelet.log &
kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode nftables --cluster-cidr 10.244.0.0/16 \
  --oom-score-adj 0 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
  --conntrack-tcp-timeout-close-wait 0 &>>kube-proxy.log &
wait
