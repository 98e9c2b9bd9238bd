"""Four ranks that are hard to stop. Each says so in ready-<rank>, in the folder that is given."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

rank = int(os.environ["RANK"])
if rank == 0:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 600 &"], start_new_session=True, check=True)
elif rank in (1, 2):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
Path(sys.argv[1], f"ready-{rank}").write_text(str(os.getpid()))
if rank == 2:
    os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(600)
