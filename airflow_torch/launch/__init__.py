"""Starts, watches and stops torchrun.

In the task:     request, program, inputs, code, snapshot, begin, folders, monitor, hangs, failures,
                 result, local, mailbox
On a Spark node: network, local, mailbox
In the agent:    agent, site, workdir, command, staging, mirror, ranks, gauges, relay, lines, presence,
                 processes
Below the agent: torchrun
In each rank:    rank, watcher, returned (standard library only)
"""
