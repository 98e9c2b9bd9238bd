"""Each rank's peak memory as a Llama is built, loaded, checkpointed, resumed and saved under FSDP.

python -m benchmarks.large_model [--gigabytes 2] [--ranks 4] [--stores disk minio]

A peak is the kernel's high-water mark of the resident set, which counts the pages of mapped files. The limit
is a rank's share of the state, one staging copy of that share, and 600 MB.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from airflow_torch.storage.location import Location
from tests.support.stores import minio

ALLOWANCE = 600e6


def build(gigabytes: float) -> Any:
    """In float32. Its two tables of words are an eighth of it each."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 32 * max(1, round((gigabytes * 1e9 / 4 / 128) ** 0.5 / 32))
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "vocab_size": 16 * width}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=4, use_cache=False))


def checksum(model: Any) -> int:
    """Of the bits of the weights that this rank holds. The ranks' add up to the whole model's."""
    import torch

    parts = (one.to_local() if hasattr(one, "to_local") else one for one in model.parameters())
    return sum(int(rows.detach().view(torch.int32).sum()) for part in parts for rows in part.split(256))


def write_pretrained(given: argparse.Namespace, note: Callable[..., None]) -> None:
    model = build(given.gigabytes)
    model.save_pretrained(given.folder / "pretrained", max_shard_size=int(given.gigabytes * 1e9 / 2))
    note(checksum=checksum(model))


def train(given: argparse.Namespace, note: Callable[..., None]) -> None:
    """The job "first" ends with a checkpoint, which "second" resumes from."""
    import torch

    from airflow_torch import training

    @contextmanager
    def phase(name: str, copies: int) -> Iterator[None]:
        """The state is so many copies of the weights."""
        Path("/proc/self/clear_refs").write_text("5")  # the high-water mark falls to the present size
        began = time.monotonic()
        yield
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        share = copies * sum(one.to_local().nbytes for one in model.parameters())
        note(phase=name, peak=peak, share=share, seconds=time.monotonic() - began)

    with ExitStack() as running:
        run = running.enter_context(training.start(strategy="fsdp"))
        start_from = given.start_from if given.job == "load" else None
        with phase("load" if start_from else "build", 1):
            with torch.device("meta"):
                net = build(given.gigabytes)
            model: Any = run.wrap(net, start_from=start_from)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        if given.job == "first":
            run.resume(model=model, optimizer=optimizer)
            ids = torch.arange(8)[None] + run.rank
            run.backward(model(ids, labels=ids).loss)
            run.step(optimizer)
            with phase("checkpoint", 2):
                run.checkpoint()
                running.close()  # waits for the commit
        elif given.job == "second":
            with phase("resume", 2):
                run.resume(model=model, optimizer=optimizer)
            with phase("save_model", 2):
                run.save_model(model)
        note(checksum=checksum(model))


def launch(job: str, ranks: int, arguments: list[Any], folder: Path, env: dict[str, str]) -> list[Any]:
    """What the ranks have noted, in their order."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = [f"--nproc-per-node={ranks}", "-m", __spec__.name, "--job", job, "--folder", folder, *arguments]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}
    (notes := folder / "notes.jsonl").write_text("")
    subprocess.run([*torchrun, *map(str, program)], env=env, check=True, stdout=subprocess.DEVNULL)
    return sorted(map(json.loads, notes.read_text().splitlines()), key=lambda one: one["rank"])


def measure(
    given: argparse.Namespace, folder: Path, root: Location, env: dict[str, str], stored: int
) -> bool:
    """Prints a row for each phase, and returns whether all are within the limit."""
    env = env | {f"AIRFLOW_TORCH_{name.upper()}": (root / name).uri for name in ("output", "checkpoints")}
    phases, sums = defaultdict(list), []
    jobs = [("load", "pretrained"), ("first", ""), ("second", ""), ("load", "output")]
    for number, (job, source) in enumerate(jobs):
        arguments = ["--gigabytes", given.gigabytes, "--start-from", (root / source).uri]
        notes = launch(job, given.ranks, arguments, folder, env)
        sums.append(sum(one.get("checksum", 0) for one in notes))
        for one in notes:
            if "phase" in one and one["phase"] != ("", "", "build", "load")[number]:  # measured already
                phases[one["phase"]].append(one)
    if sums[0] != stored or len(set(sums[1:])) > 1:
        raise SystemExit(f"The weights changed on their way: {stored} was stored, and the jobs had {sums}.")
    is_within = True
    for name, ranks in phases.items():
        is_within &= all(one["peak"] <= 2 * one["share"] + ALLOWANCE for one in ranks)
        peaks, share = ", ".join(f"{one['peak'] / 1e6:,.0f}" for one in ranks), ranks[0]["share"]
        cells = ["disk" if root.is_local else "MinIO", name, peaks, f"{share / 1e6:,.0f}"]
        print(
            "|",
            " | ".join(cells),
            f"| {(2 * share + ALLOWANCE) / 1e6:,.0f} | {ranks[0]['seconds']:.1f} |",
            flush=True,
        )
    return is_within


def main(given: argparse.Namespace) -> None:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        [written] = launch("pretrained", 1, ["--gigabytes", given.gigabytes], folder, {})
        print("| Store | Phase | Each rank's peak, MB | Share, MB | Limit, MB | Seconds |")
        if "disk" in given.stores:
            results.append(measure(given, folder, Location.parse(folder), {}, written["checksum"]))
        if "minio" in given.stores:
            with minio(folder) as store:
                root = Location.parse(store.uri, store.options)
                for file in (folder / "pretrained").iterdir():
                    (root / "pretrained" / file.name).upload(file)
                env = {
                    "AWS_ACCESS_KEY_ID": store.options["key"],
                    "AWS_SECRET_ACCESS_KEY": store.options["secret"],
                }
                env |= {"AWS_ENDPOINT_URL": store.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
                results.append(measure(given, folder, root, env, written["checksum"]))
    if not all(results):
        raise SystemExit("A rank went above its limit.")


def on_rank(given: argparse.Namespace) -> None:
    def note(**values: Any) -> None:
        with (given.folder / "notes.jsonl").open("a") as notes:
            notes.write(json.dumps({"rank": int(os.environ["RANK"]), **values}) + "\n")

    (write_pretrained if given.job == "pretrained" else train)(given, note)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of the weights")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--stores", nargs="+", choices=["disk", "minio"], default=["disk"])
    for hidden, kind in (("--job", str), ("--start-from", str), ("--folder", Path)):
        parser.add_argument(hidden, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (on_rank if options.job else main)(options)
