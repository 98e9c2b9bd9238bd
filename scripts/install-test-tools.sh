#!/bin/sh
# Installs the servers and programs that the tests run: Debian's with apt, the others into .tools/.
# What is already there is left alone. With --basic, only what `make test` needs.
set -eu
cd "$(dirname "$0")/.."

debian="gcc iproute2 libc6-dev"
if [ "${1:-}" != --basic ]; then
    debian="$debian libjersey1-core-java libjersey1-server-java libjersey1-servlet-java"
    debian="$debian chromium libpostgresql-jdbc-java postgresql"
    debian="$debian munge openssh-server slurm-client slurmctld slurmd"
    debian="$debian libseccomp2 openssl"
fi

install_debian() {
    if ! command -v apt-get >/dev/null; then
        echo "The tests need Debian or Ubuntu, for these packages:" $debian >&2
        exit 1
    fi
    missing=""
    for package in $debian; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends$missing"
    # A new sshd would listen on every interface, now and after each boot. Slurm's daemons start only if configured.
    case "$missing" in *openssh-server*)
        echo "The system's sshd is kept from starting by /etc/ssh/sshd_not_to_be_run. The tests start their own."
        install="mkdir -p /etc/ssh && touch /etc/ssh/sshd_not_to_be_run && $install" ;;
    esac
    if [ "$(id -u)" = 0 ]; then
        sh -c "$install"
    elif sudo -n true 2>/dev/null; then
        sudo -n sh -c "$install"
    else
        echo "The tests need more packages. Run: sudo sh -c '$install'" >&2
        exit 1
    fi
}

# Usage: install_conda FOLDER PACKAGES [OPTION]
install_conda() {
    [ ! -e ".tools/$1/.installed" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "The tests need $2 from conda-forge, and micromamba, which installs it, is not on the PATH." >&2
        echo "Install micromamba, and run this again." >&2
        exit 1
    fi
    echo "Installing $2 into .tools/$1"
    rm -rf ".tools/$1"
    micromamba create --quiet --yes ${3:-} --override-channels --channel conda-forge --prefix "$PWD/.tools/$1" $2
    touch ".tools/$1/.installed"
}

# Unpacked and not installed: the package would enable a containerd service, and it conflicts with Docker's.
install_containerd() {
    [ ! -e .tools/containerd/.installed ] || return 0
    echo "Unpacking containerd into .tools/containerd"
    rm -rf .tools/containerd
    mkdir -p .tools/containerd/apt/lists/partial
    (
        cd .tools/containerd/apt
        # With lists of its own, apt needs no root.
        set -- -qq -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)"
        apt-get "$@" update
        apt-get "$@" download busybox-static containerd containernetworking-plugins runc
        for package in *.deb; do dpkg-deb --extract "$package" ..; done
    )
    rm -r .tools/containerd/apt
    touch .tools/containerd/.installed
}

# Later versions take several times as long to install, and send telemetry unless told not to.
install_azurite() {
    [ ! -e .tools/azurite/.installed ] || return 0
    echo "Installing Azurite into .tools/azurite"
    PATH="$PWD/.tools/node/bin:$PATH" npm install --prefix .tools/azurite --loglevel error --no-audit --no-fund \
        --ignore-scripts --omit optional --maxsockets 50 azurite@3.33.0
    touch .tools/azurite/.installed
}

# Apart from .venv, where they would bring hundreds of packages and slow every start of Airflow.
install_providers() {
    ! cmp -s tests/storage/providers.txt .tools/providers/.installed || return 0
    echo "Installing Airflow's cloud providers into .tools/providers"
    "${PYTHON:-python3}" -m venv --clear .tools/providers
    .tools/providers/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
        --target .tools/providers/packages --requirement tests/storage/providers.txt
    cp tests/storage/providers.txt .tools/providers/.installed
}

install_mlflow() {
    ! cmp -s tests/support/mlflow_server.txt .tools/mlflow/.installed || return 0
    echo "Installing the MLflow server into .tools/mlflow"
    "${PYTHON:-python3}" -m venv --clear .tools/mlflow
    .tools/mlflow/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
        --requirement tests/support/mlflow_server.txt
    cp tests/support/mlflow_server.txt .tools/mlflow/.installed
}

install_debian
[ "${1:-}" != --basic ] || exit 0
install_providers &
providers=$!
install_mlflow &
mlflow=$!
install_conda minio minio-server --no-deps
install_conda compose docker-compose --no-deps
# This old pyspark is wanted only for its jars, which hold a whole HDFS server.
install_conda hadoop pyspark=2.4.6 --no-deps
install_conda kubernetes "kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd" --no-deps
install_containerd
install_conda node nodejs=22
install_azurite
wait "$providers"
wait "$mlflow"
