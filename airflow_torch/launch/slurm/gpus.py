"""A cluster's GPUs as sinfo tells them. It knows nothing of their memory."""

import re
import shlex

from airflow_torch.gpu.devices import HEALTHY, Inventory, counted_inventory

_GRES = re.compile(r"\bgpu(?::([^:,]+))?:(\d+)")
_USABLE = re.compile(r"(idle|mix|alloc|comp|plnd)[~#+-]?")  # a cloud node that is powered down is usable
_LINE = "airflow-torch node|"


def sinfo_script(partition: str | None) -> str:
    only = f" --partition={shlex.quote(partition)}" if partition else ""
    columns = "NodeList:200,StateCompact:20,Gres:200,GresUsed:200"
    return f"nodes=$(sinfo --noheader --Node{only} --Format={columns}) && sed 's/^/{_LINE}/' <<<\"$nodes\""


def parse_inventories(output: str) -> list[Inventory]:
    """A node is listed once for each of its partitions."""
    inventories = {}
    for host, state, gres, used in re.findall(rf"{re.escape(_LINE)}(\S+) +(\S+) +(\S+) +(\S+)", output):
        kinds = _GRES.findall(gres)
        inventories[host] = counted_inventory(
            host,
            sum(int(count) for _, count in kinds),
            ["a Slurm job"] * sum(int(count) for _, count in _GRES.findall(used)),
            model=", ".join(model for model, _ in kinds if model) or "unknown",
            health=HEALTHY if _USABLE.fullmatch(state) else f"on a node that is {state}",
        )
    return list(inventories.values())
