# An image for the Kubernetes launcher. It holds neither airflow-torch nor your code: the job carries both.
# @task.torchrun needs the minor version of Python that Airflow has.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

# PyPI's torch brings CUDA's libraries with it. Add your store's client in place of s3fs, and your own packages.
RUN pip install --no-cache-dir "torch>=2.9" numpy pyarrow safetensors xxhash s3fs

# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# By number, as the restricted Pod Security level demands. It is that of Airflow's image, for shared volumes.
RUN useradd --create-home --uid 50000 trainer
USER 50000
