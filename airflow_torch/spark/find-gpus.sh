#!/bin/sh
# Spark's discovery script on YARN: prints the GPUs that the container has been given.
set -e
uuids=$(nvidia-smi --query-gpu=uuid --format=csv,noheader)
printf '{"name": "gpu", "addresses": [%s]}\n' "$(echo "$uuids" | sed 's/.*/"&"/' | paste -s -d , -)"
