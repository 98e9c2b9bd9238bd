#!/bin/sh
# A Spark discovery script: prints the healthy GPUs that this worker may use, by UUID.
exec python -c '
import json
from airflow_torch.gpu.inventory import list_gpus
print(json.dumps({"name": "gpu", "addresses": [gpu.uuid for gpu in list_gpus() if gpu.healthy]}))
'
