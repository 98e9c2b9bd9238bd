"""DAGs that never run. Their task instances are given reports by tests/ui/stored.py."""

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, Asset

with DAG("stored", is_paused_upon_creation=True):
    for name in ("prepare", "train", "other"):
        BashOperator(task_id=name, bash_command="true")
    BashOperator(task_id="publish", bash_command="true", outlets=[Asset("stored-model")])
    BashOperator.partial(task_id="trials").expand(bash_command=["true"] * 3)

with DAG("stored_many", is_paused_upon_creation=True):
    for name in ("prepare", "train"):
        BashOperator(task_id=name, bash_command="true")
    BashOperator(task_id="publish", bash_command="true", outlets=[Asset("stored-many-model")])
