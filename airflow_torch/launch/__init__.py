"""Starts, watches and stops torchrun.

In the task:     folders, monitor, hangs, failures, local
In the agent:    agent, command, ranks, relay, lines, presence
In each rank:    rank, watcher (standard library only)
"""
