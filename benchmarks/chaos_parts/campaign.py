"""Kills an operator's tries, retries it as Airflow would, and checks what comes out."""

import random
import signal
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import psutil

from chaos_parts.stages import GRACE_PERIOD, KillPlan, Stage
from chaos_parts.tries import TaskProcess, end_orphans

FAULTS = ("wrong results", "false successes", "orphans", "needless failures", "temp files")
_HANG_SECONDS = 300
_POLL_SECONDS = 0.005


@dataclass
class Score:
    kills: list[tuple[str, str, str]] = field(default_factory=list)  # phase, victim, signal
    runs: int = 0
    faults: Counter[str] = field(default_factory=Counter)


class Campaign:
    def __init__(self, stage: Stage, folder: Path, temp: Path, seed: int) -> None:
        self.score = Score()
        self._stage = stage
        self._folder = folder / stage.name
        self._temp = temp
        self._chance = random.Random(f"{seed} {stage.name}")
        self._tries = count(1)

    def run(self, kills: int) -> Any:
        """The result of the last run that succeeded, for the next operator to work on."""
        result = self.unbroken()
        while (left := kills - len(self.score.kills)) > 0:
            result = self._broken(min(left, self._stage.kills_per_run)) or result
        return result

    def unbroken(self, name: str = "unbroken") -> Any:
        """From an empty workspace. Later runs must give the same."""
        stage = self._stage
        stage.marks = {}
        self._new_workspace(name)
        attempt = self._start()
        while attempt.is_running() and time.monotonic() < attempt.started + _HANG_SECONDS:
            stage.marks.setdefault(stage.phase(attempt), time.monotonic() - attempt.started)
            time.sleep(_POLL_SECONDS)
        stage.marks.setdefault(stage.phases[-1], time.monotonic() - attempt.started)
        outcome = self._finish(attempt)
        if "result" not in outcome:
            raise SystemExit(f"The unbroken {stage.name} failed: {outcome['error']}. See {attempt.log}.")
        stage.expected = stage.describe(outcome["result"])
        return outcome["result"]

    def _broken(self, kills: int) -> Any:
        """One task instance, from its first try to its success."""
        self.score.runs += 1
        self._new_workspace(f"run-{self.score.runs}")
        self._stage.fill_workspace(self.score.runs)
        # The last phase comes once, at the end: after it a retry has little left to do.
        *early, last = self._stage.phases
        plan = self._chance.sample(list(islice(cycle(early), kills - 1)), kills - 1)
        for phase in [*plan, last if plan else self._chance.choice(early), None]:
            plan = self._stage.plan_kill(phase, self._chance) if phase else None
            attempt = self._start(plan.stop_at if plan else None)
            was_hit = plan is not None and self._kill(attempt, plan)
            outcome = self._finish(attempt)
            for harmed in self._stage.after_try():
                self._fault("wrong results", f"{harmed} is no longer whole", attempt)
            for published in self._stage.published():
                self._compare(published, "wrong results", attempt)
            if "result" in outcome:
                self._compare(outcome["result"], "false successes" if was_hit else "wrong results", attempt)
                self._check_temp(attempt, was_hit)
                return outcome["result"]
            if outcome.get("final") or not was_hit:
                self._fault("needless failures", outcome["error"], attempt)
        return None

    def _kill(self, attempt: TaskProcess, plan: KillPlan) -> bool:
        number = self._chance.choice([signal.SIGKILL, signal.SIGTERM])
        role_draw, process_draw = self._chance.random(), self._chance.random()
        while attempt.is_running() and time.monotonic() < attempt.started + _HANG_SECONDS:
            if plan.is_due(attempt):
                victims = attempt.victims()
                roles = self._least_hit(victims)
                role = roles[int(role_draw * len(roles))]
                victim: psutil.Process = victims[role][int(process_draw * len(victims[role]))]
                phase = self._stage.phase(attempt)
                if attempt.hit(victim, number):
                    self.score.kills.append((phase, role, number.name))
                    print(
                        f"{attempt.log.stem}: {number.name} to {role} in {plan.stop_at or phase}", flush=True
                    )
                    return True
            time.sleep(_POLL_SECONDS)
        return False

    def _least_hit(self, roles: Collection[str]) -> list[str]:
        """The task is always there, and would otherwise take most of the kills."""
        hits = Counter(role for _, role, _ in self.score.kills)
        fewest = min(hits[role] for role in roles)
        return sorted(role for role in roles if hits[role] <= fewest + 1)

    def _new_workspace(self, name: str) -> None:
        self._stage.workspace = self._folder / name
        self._stage.workspace.mkdir(parents=True)

    def _start(self, stop_at: str | None = None) -> TaskProcess:
        log = self._stage.workspace / f"{self._stage.name}-{next(self._tries)}.log"
        return TaskProcess(self._stage.operator(), log, stop_at)

    def _finish(self, attempt: TaskProcess) -> dict[str, Any]:
        outcome = attempt.finish(_HANG_SECONDS)
        for command in end_orphans(GRACE_PERIOD + 5):
            self._fault("orphans", command, attempt)
        return outcome

    def _compare(self, result: Any, fault: str, attempt: TaskProcess) -> None:
        try:
            found = self._stage.describe(result)
        except Exception as error:
            self._fault(fault, f"it cannot be read: {error!r}", attempt)
            return
        if differing := [name for name, value in self._stage.expected.items() if found[name] != value]:
            self._fault(fault, f"{' and '.join(differing)} differ from the unbroken run", attempt)

    def _check_temp(self, attempt: TaskProcess, was_hit: bool) -> None:
        """What a kill leaves may stay until the next task starts."""
        for path in [] if was_hit else self._temp.iterdir():
            self._fault("temp files", path.name, attempt)
            path.rename(attempt.log.with_name(path.name))

    def _fault(self, kind: str, detail: str, attempt: TaskProcess) -> None:
        self.score.faults[kind] += 1
        print(f"FAULT, {kind}: {detail[:500]} (see {attempt.log})", flush=True)
