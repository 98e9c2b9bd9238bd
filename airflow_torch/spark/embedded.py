"""Sizes a Spark that runs inside the task to the cores and the memory that the task may use."""

_MIB = 1 << 20
_SMALLEST_HEAP = 512 * _MIB
_LARGEST_HEAP = 31 * 1024 * _MIB  # above it, Java's pointers double in size
_HEAP_PER_CORE = 2048 * _MIB
_MEMORY_PER_CORE = 1024 * _MIB  # a share of the heap, and a Python worker


def local_defaults(cores: int, memory: int) -> dict[str, str]:
    """Settings for a Spark that runs inside the task. Half of the memory stays free for Python."""
    cores = max(1, min(cores, memory // _MEMORY_PER_CORE))
    heap = max(_SMALLEST_HEAP, min(memory // 2, cores * _HEAP_PER_CORE, _LARGEST_HEAP))
    return {
        "spark.master": f"local[{cores}]",
        "spark.driver.memory": f"{heap // _MIB}m",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
    }
