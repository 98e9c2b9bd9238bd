"""The bash scripts that submit, find and cancel a job, and its batch script. All are pure functions."""

import inspect
import shlex
from collections.abc import Mapping, Sequence

from airflow_torch.launch.launcher import Handle
from airflow_torch.node import bootstrap

# In the job's working directory, which is the user's home unless the options have a chdir.
_OUTPUT_FOLDER = ".airflow-torch"
SETUP_VARIABLE = "AIRFLOW_TORCH_SETUP"
# Start the lines that are ours, among whatever the login scripts print.
JOB_LINE = "airflow-torch job|"
OUTPUT_LINE = "airflow-torch output"

_BATCH_SCRIPT = """#!/bin/bash
refuse() {{ echo {refusal} "$@" >&2; exit 1; }}
echo "Started on $HOSTNAME."

trap 'trap - EXIT; refuse "its setup failed on $HOSTNAME."' EXIT
set -e
eval "${setup}"
set +eux +o pipefail
trap - EXIT
unset {setup} SLURM_CLUSTERS

pythons=({pythons})
check='import importlib.util as u, sys; sys.exit(sys.version_info < (3, 11) or not u.find_spec("{needs}"))'
for python in "${{pythons[@]}}" ""; do
    [ -n "$python" ] || refuse "$HOSTNAME has no Python of 3.11 or newer with {needs}; it tried" \\
        "${{pythons[*]}}. Name one in the operator's python, or put one on the PATH in setup."
    "$python" -c "$check" 2>/dev/null && break
done

# This also waits for a controller that is away, without which srun and scontrol would fail.
time_left() {{
    until squeue --noheader --all --jobs="$SLURM_JOB_ID" --format=%L || [ $? = 127 ]; do sleep 5; done
}}
left=$(time_left)

verdict=$(srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole \\
    --export=ALL --input=all --cpu-bind=none --mpi=none --kill-on-bad-exit=1 --wait=0 \\
    "$python" -c {bootstrap} - airflow_torch.node.slurm "$left" $$ <<'PACKAGE'
{package}
PACKAGE
) || exit

if [[ $verdict = *requeue* ]]; then
    time_left >/dev/null
    for _ in 1 2 3; do scontrol requeue "$SLURM_JOB_ID" && sleep 60; sleep 5; done
    exit 1
fi
rm -f "$SLURM_SUBMIT_DIR"/{output}  # the workspace says the rest
[[ $verdict != *failed* ]]
"""


def output_file(handle: Handle) -> str:
    return f"{_OUTPUT_FOLDER}/{handle['name']}.out"


def batch_script(handle: Handle, pythons: Sequence[str], needs: str, package: str) -> str:
    """The agent runs under the first of `pythons` that has the module `needs`. `package` is in base64."""
    return _BATCH_SCRIPT.format(
        refusal=shlex.quote(bootstrap.REFUSAL),
        setup=SETUP_VARIABLE,
        pythons=shlex.join(pythons),
        needs=needs,
        bootstrap=shlex.quote(inspect.getsource(bootstrap)),
        package=package,
        output=shlex.quote(output_file(handle)),
    )


def submit_script(handle: Handle, options: Sequence[str], env: Mapping[str, str], batch: str) -> str:
    """Prints the job's id. If there is a job of this name already, that is the one."""
    output = shlex.quote(output_file(handle))
    return "\n".join(
        [
            _prelude(handle),
            f"mkdir -p {_OUTPUT_FOLDER} && exec 9>>{output} && flock 9 2>/dev/null",
            f'id=$({_squeue(handle)} --user="$UID" --format=%i) || exit',
            "id=$(grep -m 1 '^[0-9]' <<<\"$id\")",
            # Builtins, so that neither a secret nor the script is on a command line.
            *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
            f'[ -n "$id" ] || id=$(printf %s {shlex.quote(batch)} | sbatch {shlex.join(options)}) ||',
            f"    {{ code=$?; [ -s {output} ] || rm -f {output}; exit $code; }}",
            f'echo "{JOB_LINE}$id"',
        ]
    )


def status_script(handle: Handle) -> str:
    """Prints a line for each job of this name, and then the end of its output."""
    output, line = shlex.quote(output_file(handle)), shlex.quote(f"{JOB_LINE}%i|%T|%N|%S|%r")
    return "\n".join(
        [
            _prelude(handle),
            "export SLURM_TIME_FORMAT=%s",
            # The sbatch of a task that was killed may still be at work.
            f"[ ! -e {output} ] || flock --shared {output} true 2>/dev/null",
            f'jobs=$({_squeue(handle)} --user="$UID" --format={line}) || exit',
            # Dearer for the controller. A triggerer may be another user than the one who submitted.
            f'[[ $jobs = *"{JOB_LINE}"* ]] || jobs=$({_squeue(handle)} --format={line}) || exit',
            'echo "$jobs"',
            f"echo {OUTPUT_LINE}; tail -n 30 {output} 2>/dev/null | tail -c 8000; true",
        ]
    )


def cancel_script(handle: Handle, *, force: bool) -> str:
    """Without `force`, only a job that waits: scancel gives ranks the cluster's grace period, not ours."""
    output, only = shlex.quote(output_file(handle)), "" if force else " --state=PENDING"
    scancel = f"scancel --name={shlex.quote(handle['name'])}{only} || exit"
    return "\n".join([_prelude(handle), scancel, f"[ -s {output} ] || rm -f {output}" if force else ""])


def requeue_script(handle: Handle, job_id: str) -> str:
    return f"{_prelude(handle)}\nscontrol requeue {shlex.quote(job_id)}"


def _prelude(handle: Handle) -> str:
    # A filter among the user's own defaults would hide the job, which would then seem to have ended.
    lines = ["unset ${!SQUEUE_@} ${!SCANCEL_@}", f"cd -- {shlex.quote(handle['folder'])} || exit"]
    if handle["clusters"]:
        lines.append(f"export SLURM_CLUSTERS={shlex.quote(handle['clusters'])}")
    return "\n".join(lines)


def _squeue(handle: Handle) -> str:
    name = shlex.quote(handle["name"])
    return f"squeue --noheader --all --states=all --name={name} --sort=i"
