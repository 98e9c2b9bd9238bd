#!/bin/bash
# The namespaces and cgroups of the node in kubernetes.py. It runs in the cluster's folder.
set -euo pipefail

# Runs a command in a new child of each of our cgroups, and removes them after it.
in_cgroups() {
    [ -d /sys/fs/cgroup/memory ] || { echo "The node needs cgroup v1." >&2; exit 1; }
    made=()
    trap 'for group in "${made[@]}"; do find "$group" -depth -type d -delete; done' EXIT
    while IFS=: read -r _ kind path; do
        kind=${kind#name=}
        group=/sys/fs/cgroup/${kind:-unified}${path%/}/tests-kubernetes-$$
        mkdir "$group"
        made+=("$group")
        if [ "$kind" = cpuset ]; then
            for name in cpus mems; do cat "$group/../cpuset.$name" >"$group/cpuset.$name"; done
        fi
        # By default, a busy machine would give all the pods together the time of one process.
        [ ! -e "$group/cpu.shares" ] || echo 4096 >"$group/cpu.shares"
    done </proc/self/cgroup
    (
        for group in "${made[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
        exec "$@"
    )
}

# Mounted afresh in the cgroup namespace, each hierarchy's root is our own subtree.
mount_cgroups() {
    mount -t tmpfs none /sys/fs/cgroup
    while IFS=: read -r _ kind _; do
        name=${kind#name=}
        target=/sys/fs/cgroup/${name:-unified}
        mkdir "$target"
        case $kind in
            "") mount -t cgroup2 none "$target" ;;
            name=*) mount -t cgroup -o "none,$kind" none "$target" ;;
            *) mount -t cgroup -o "$kind" none "$target" ;;
        esac
    done </proc/self/cgroup
}

# The kubelet would set these for the whole machine. It sees plain files with its values, and cannot write.
protect_kernel_settings() {
    for name in vm kernel; do mount --bind -o ro /proc/sys/$name /proc/sys/$name; done
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p /run)
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
}

# The kubelet adds up the CPUs of each NUMA node, so it is shown the real ones several times.
# Invented ones would not do: it writes their numbers to a cpuset. Pods mount a /sys of their own.
pretend_cpus() {
    real=(/sys/devices/system/cpu/cpu[0-9]*)
    mount -t tmpfs none /sys/devices/system/node
    for ((copy = 0; copy * ${#real[@]} < $1; copy++)); do
        mkdir /sys/devices/system/node/node$copy
        ln -s "${real[@]}" /sys/devices/system/node/node$copy
    done
}

# Pods join the node's own network, so they reach what it reaches, with no routing.
bridge_pods() {
    # Without an address of its own, a bridge takes that of a pod.
    ip link add cni0 address "$(cat /sys/class/net/eth0/address)" type bridge
    ip addr flush dev eth0
    ip link set eth0 master cni0
    ip addr add "$1/24" dev cni0
    ip link set cni0 up
}

# The node's first process. It ends with its input, so with the test, and the kernel then kills all the others.
boot() {
    trap exit TERM
    umount -R /sys
    mount -t sysfs -o ro none /sys
    mount_cgroups
    protect_kernel_settings
    pretend_cpus "$2"
    bridge_pods "$1"
    # On disk, or an emptyDir would count as its pod's memory.
    mkdir kubelet /var/lib/kubelet
    mount --bind kubelet /var/lib/kubelet
    mount --make-rshared /  # within this namespace only: unshare has made every mount private
    containerd --config containerd.toml >containerd.log 2>&1 &
    until [ -S /run/containerd/containerd.sock ]; do
        kill -0 $! || { cat containerd.log >&2; exit 1; }
        sleep 0.1
    done
    ctr --namespace k8s.io images import image.tar >&2
    echo up
    read -r _  # the API server is ready
    kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip "$1" >kubelet.log 2>&1 &
    while read -r _; do :; done
}

"$@"
