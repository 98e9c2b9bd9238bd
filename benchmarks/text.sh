#!/bin/sh
# Runs benchmarks/text.py where LitData is installed. Arguments are passed on.
set -eu
cd "$(dirname "$0")/.."

python=.tools/peers/bin/python
[ -e .tools/peers/.installed ] || benchmarks/run.sh --help > /dev/null
data=$PWD/.tools/bench/text
[ -e "$data/tokenizer/tokenizer.json" ] || $python -c 'import sys, transformers
transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(sys.argv[1])' "$data/tokenizer"

export AIRFLOW_HOME="$data/airflow" AIRFLOW__LOGGING__LOGGING_LEVEL=ERROR
export AWS_EC2_METADATA_DISABLED=true HF_HUB_OFFLINE=1
# LitData calls home, so it gets a network with only loopback.
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh $python -m benchmarks.text "$data" "$@"
