#!/bin/sh
# Runs benchmarks/loader.py and photos.py with the other loaders installed beside .venv.
# Given arguments, it runs one and passes them on: the photos after the word `photos`, else the loader.
set -eu
cd "$(dirname "$0")/.."

peers=.tools/peers
if ! cmp -s benchmarks/peers.txt $peers/.installed; then
    echo "Installing the other loaders into $peers"
    .venv/bin/python -m venv $peers
    # They borrow .venv's packages, so that all are timed on the same torch, numpy and pyarrow.
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    .venv/bin/python -c "$packages" > "$($peers/bin/python -c "$packages")/project.pth"
    # A newer boto3 would bring a botocore that s3fs refuses.
    pins=$(sed -n '/^torch==/p; s/^botocore==/boto3==/p' constraints.txt)
    $peers/bin/pip install --quiet --requirement benchmarks/peers.txt $pins
    cp benchmarks/peers.txt $peers/.installed
fi

if [ $# = 0 ]; then
    benchmarks/run.sh loader
    exec benchmarks/run.sh photos
fi
module=loader
case $1 in loader | photos) module=$1 && shift ;; esac

data=$PWD/.tools/bench
export AIRFLOW_HOME="$data/airflow" AIRFLOW__LOGGING__LOGGING_LEVEL=ERROR HF_HOME="$data/hf"
export AWS_EC2_METADATA_DISABLED=true HF_HUB_OFFLINE=1 HF_DATASETS_DISABLE_PROGRESS_BARS=1
# Some of them call home, so they get a network with only loopback.
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh \
    $peers/bin/python -m benchmarks.$module "$data" "$@"
