"""Prints how far an epoch raises this process's anonymous memory. Arguments: a dataset and a batch size."""

import re
import sys
from pathlib import Path

from airflow_torch.training import Loader


def anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    imported = anonymous_bytes()
    print(max(anonymous_bytes() for _ in Loader(sys.argv[1], batch_size=int(sys.argv[2]))) - imported)
