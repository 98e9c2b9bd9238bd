import os
import pathlib

pathlib.Path(os.environ["AIRFLOW_TORCH_CHECKPOINTS"], "count").write_text("1")
raise ValueError("as planned")
