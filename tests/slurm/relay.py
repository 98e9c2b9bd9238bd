"""A ProxyCommand: joins stdin and stdout to the SSH port of a host."""

import os
import select
import socket
import sys

with socket.create_connection((sys.argv[1], 22)) as server:
    targets = {0: server.fileno(), server.fileno(): 1}
    while True:
        source = select.select(list(targets), [], [])[0][0]
        if not (chunk := os.read(source, 4096)):
            break
        os.write(targets[source], chunk)
