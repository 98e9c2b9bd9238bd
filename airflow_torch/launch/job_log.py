"""Passes a job's events on to the task's log and its tab, each from where it has come to."""

from contextlib import suppress
from typing import Any

from airflow_torch.launch.failures import describe, first_failure
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.task import JobWatcher
from airflow_torch.launch.watch import Watch
from airflow_torch.node.events import EventReader
from airflow_torch.storage.location import Location


class JobLog:
    def __init__(self, events: Location, record: JobRecord, watch: Watch, watcher: JobWatcher) -> None:
        self._watch = watch
        self._log = watcher.log
        self._observer = watcher.report
        self._logs_the_end = watcher.logs_the_end
        offsets = watch.offsets
        if (seen := watcher.report.begin(watch.try_folder, record)) is not None:
            offsets = [min(logged, seen.get(node, (0, 0))) for node, logged in enumerate(offsets)]
        self.reader = EventReader(events, offsets)
        self.states: dict[int, dict[str, Any]] = {}  # of the nodes that have begun since the job last started
        self._note = ""
        self._unlogged: list[dict[str, Any]] = []

    def read(self) -> None:
        events, heads = self.reader.read(), self.reader.states
        latest = max((head.get("restart", 0) for head in heads.values()), default=0)
        before, self.states = (
            self.states,
            {n: head for n, head in heads.items() if head.get("restart", 0) == latest},
        )
        for event in events:
            self._observe(event)
        if heads:
            with suppress(Exception):
                self._observer.observe_nodes(heads)
        self._unlogged += events
        outcomes = self.outcomes()
        is_end = outcomes and not any(outcome.get("interrupted") for outcome in outcomes)
        if self._logs_the_end or not is_end:
            self._write_unlogged()
        # A restart tells of older ranks than the state does.
        restarted = {event["node"] for event in events if "ranks" in event}
        for node, state in self.states.items():
            has_changed = state.get("ranks") != before.get(node, {}).get("ranks")
            if state.get("ranks") and (has_changed or node in restarted):
                self._observe({"type": "ranks", "node": node, "ranks": state["ranks"]})

    def note(self, text: str) -> None:
        """From the back end. It is logged when it changes."""
        if text and text != self._note:
            self._note = text
            self._log.info("%s", text)

    def outcomes(self) -> list[dict[str, Any]]:
        ended = ((node, state["outcome"]) for node, state in self.states.items() if state.get("outcome"))
        return [{**outcome, "host": self._host(node)} for node, outcome in ended]

    def _write_unlogged(self) -> None:
        events, self._unlogged, logged = self._unlogged, [], list(self._watch.offsets)
        for event in events:
            if event["offset"] > logged[event["node"]]:
                self._write_log(event)
                logged[event["node"]] = event["offset"]
        self._watch.offsets = logged

    def _observe(self, event: dict[str, Any]) -> None:
        with suppress(Exception):  # training matters more than its tab
            self._observer.observe(event, self._host(event["node"]))

    def _host(self, node: int) -> str:
        return self.reader.states.get(node, {}).get("host", f"node {node}")

    def _write_log(self, event: dict[str, Any]) -> None:
        host = self._host(event["node"])
        match event["type"]:
            case "output":
                for line in event["lines"]:
                    write = self._log.warning if line.startswith("WARNING") else self._log.info
                    write("%s", f"[rank {event['rank']}] {line}")
            case "note":
                self._log.info("%s", f"[{host}] {event['text']}")
            case "restart":
                failure = first_failure(event["failures"])
                cause = f" {describe({**failure, 'host': host})}" if failure else ""
                self._log.warning("%s", f"torchrun is restarting the ranks on {host}.{cause}")
            case "job_restart":
                self._log.info("%s", f"[{host}] The job has started again. {event.get('cause', '')}".strip())
