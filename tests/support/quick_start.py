"""Most of the tests' time goes into starting Pythons and JVMs. These settings shorten that.

Run as a module, it builds an archive of Spark's classes, which a JVM maps instead of loading them.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

_ARCHIVE = Path(__file__).parents[2] / ".tools/spark.jsa"
_STARTUP = Path(__file__).with_name("startup")
# Short-lived JVMs start faster without the optimising compiler and the verifier.
_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xverify:none"


def quick_environment(folder):
    """The variables for all that the tests start. `folder` is empty, and must outlast them."""
    Path(folder, "pyspark").symlink_to(Path(sysconfig.get_path("purelib"), "pyspark"))
    python_path = [str(_STARTUP), os.environ.get("PYTHONPATH")]
    return {
        "JAVA_TOOL_OPTIONS": _JAVA_OPTIONS,
        "SPARK_SUBMIT_OPTS": _archive_options(),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, python_path))),
        "TESTS_COMPILED_PYSPARK": str(folder),
    }


def quick_node_environment():
    """The same for Spark's servers and their executors, which are given none of our environment."""
    return {
        "JAVA_TOOL_OPTIONS": f"{_JAVA_OPTIONS} {_archive_options()}",
        "PYTHONPATH": str(_STARTUP),
        "TESTS_COMPILED_PYSPARK": os.environ["TESTS_COMPILED_PYSPARK"],
    }


def quick_python_path(folder):
    """The PYTHONPATH for nodes that see `folder`, but may not see the checkout."""
    return str(shutil.copytree(_STARTUP, Path(folder, "startup")))


def quick_slurm_settings(folder):
    """For slurm.conf. Slurm gives each task the variables that this script prints."""
    prolog = Path(folder, "prolog.sh")
    prolog.write_text(f"#!/bin/sh\necho 'export PYTHONPATH={quick_python_path(folder)}'\n")
    prolog.chmod(0o755)
    return {"TaskProlog": f'"{prolog}"'}


def _archive_options():
    """A JVM that finds the archive to be of another Java, or of other jars, silently does without."""
    # Spark splits its options at spaces.
    usable = _ARCHIVE.exists() and " " not in str(_ARCHIVE)
    return f"-XX:SharedArchiveFile={_ARCHIVE} -Xshare:auto -Xlog:cds=off" if usable else ""


def _list_classes(folder, listing):
    """Runs a typical job, and returns its Java and its class path."""
    from airflow_torch.spark.jvm import driver_session
    from airflow_torch.spark.settings import SparkSettings

    os.environ.update(JAVA_TOOL_OPTIONS=_JAVA_OPTIONS, SPARK_SUBMIT_OPTS=f"-XX:DumpLoadedClassList={listing}")
    with driver_session(SparkSettings(master="local[1]")) as spark:
        spark.range(100).selectExpr("id", "id % 3 AS kind").write.parquet(f"{folder}/table")
        counts = spark.read.parquet(f"{folder}/table").groupBy("kind").count().orderBy("kind")
        counts.mapInArrow(lambda batches: batches, counts.schema).toArrow()
        home, class_path = map(spark._jvm.System.getProperty, ("java.home", "java.class.path"))
    return f"{home}/bin/java", class_path


def _build_archive():
    _ARCHIVE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        listing, draft = f"{folder}/classes", _ARCHIVE.with_suffix(".draft")
        java, class_path = _list_classes(folder, listing)
        options = [f"-XX:SharedClassListFile={listing}", f"-XX:SharedArchiveFile={draft}", "-Xlog:cds=off"]
        subprocess.run([java, "-Xshare:dump", *options, "-cp", class_path], check=True)
        draft.replace(_ARCHIVE)


if __name__ == "__main__":
    _build_archive()
