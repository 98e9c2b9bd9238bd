"""What Spark needs on this host, checked without starting it."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from airflow_torch.errors import ConfigurationError

_OLDEST_JAVA = 17
_INSTALL_JAVA = (
    "Install it (on Debian or Ubuntu: sudo apt-get install default-jre-headless), or set JAVA_HOME to it."
)


def check_java() -> str:
    """Describe the Java that Spark would start."""
    java = _find_java()
    version = _java_version(java)
    if int(version.removeprefix("1.").partition(".")[0]) < _OLDEST_JAVA:
        raise ConfigurationError(
            f"Spark needs Java {_OLDEST_JAVA} or newer, and {java} is Java {version}. {_INSTALL_JAVA}"
        )
    return f"Java {version} at {java}"


def check_pyspark() -> str:
    """Describe the installed pyspark. It shares a folder with pyspark-client, so the two must match."""
    full, client = _installed_version("pyspark"), _installed_version("pyspark-client")
    if full is None:
        wanted = f"pyspark=={client}" if client else "pyspark"
        raise ConfigurationError(f"pyspark is not installed. Run: pip install {wanted}")
    if client not in (None, full):
        raise ConfigurationError(
            f"pyspark and pyspark-client share their files and must have one version, but are {full} and "
            f"{client}. Run: pip install --force-reinstall --no-deps pyspark=={full} pyspark-client=={full}"
            f" (if pyspark-client has no release {full}, uninstall it and reinstall pyspark alone)"
        )
    return f"pyspark {full}"


def _find_java() -> Path:
    # Spark takes JAVA_HOME over the PATH, and so must this check.
    if home := os.environ.get("JAVA_HOME"):
        java = Path(home, "bin", "java")
        if not os.access(java, os.X_OK):
            raise ConfigurationError(
                f"JAVA_HOME is {home}, which has no bin/java. "
                f"Unset it, or set it to the folder of Java {_OLDEST_JAVA} or newer."
            )
        return java
    if found := shutil.which("java"):
        return Path(found)
    raise ConfigurationError(
        f"Spark needs Java {_OLDEST_JAVA} or newer, and none is on the PATH. {_INSTALL_JAVA}"
    )


def _java_version(java: Path) -> str:
    output = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace", check=False)
    if match := re.search(r'version "(\d+(?:\.\d+)*)', output.stderr + output.stdout):
        return match[1]
    raise ConfigurationError(f"{java} -version tells no version: {output.stderr.strip()!r}. {_INSTALL_JAVA}")


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
