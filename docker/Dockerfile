# One image for Airflow and Spark, so that the driver and the executors have the same Python and the same user.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends curl openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/airflow-torch

# In a layer of its own, as it is the largest and changes least.
ARG TORCH_INDEX=""
COPY constraints.txt ./
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$(grep '^torch==' constraints.txt)"

COPY pyproject.toml README.md LICENSE ./
COPY airflow_torch airflow_torch
RUN pip install --constraint constraints.txt ".[examples,hdfs,s3]" asyncpg psycopg2-binary

# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 50000 airflow \
    && install -d -o airflow -g airflow \
        /srv/airflow /srv/airflow/data /srv/airflow/logs /srv/secrets /srv/spark /srv/workspace
USER airflow
WORKDIR /home/airflow
