# Airflow on PostgreSQL and a Spark cluster of two workers, for trying things on one machine.
# docs/guides/clusters.md tells how to use it.
# An application takes every core of the cluster, so set spark.cores.max to run tasks side by side.
# With one GPU, add --scale spark-worker-2=0.
name: airflow-torch

x-image: &image
  image: airflow-torch:local
  pull_policy: never
  init: true

x-checks: &checks
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 3m

x-airflow-environment: &airflow-environment
  AIRFLOW_HOME: /srv/airflow
  AIRFLOW__CORE__EXECUTOR: LocalExecutor
  AIRFLOW__CORE__PARALLELISM: "2"
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow-api:8080/execution/
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin # a name and a role
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /srv/secrets/logins.json
  AIRFLOW__CORE__FERNET_KEY_CMD: cat /srv/secrets/fernet-key
  AIRFLOW__API__SECRET_KEY_CMD: cat /srv/secrets/api-key
  AIRFLOW__API_AUTH__JWT_SECRET_CMD: cat /srv/secrets/jwt-key
  AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT: "60" # the API loads much of itself on the first task's call
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow@postgres:5432/airflow
  PGPASSFILE: /srv/secrets/pgpass
  # A workspace, a connection and the launcher are all that moves the flights DAG onto the cluster.
  AIRFLOW__AIRFLOW_TORCH__WORKSPACE: /srv/workspace
  AIRFLOW_CONN_SPARK_DEFAULT: spark://spark-master:7077?spark.executor.memory=1g&spark.sql.shuffle.partitions=8
  FLIGHTS_SPARK_CONN_ID: spark_default
  FLIGHTS_LAUNCHER: spark

x-airflow: &airflow
  <<: *image
  restart: unless-stopped
  environment: *airflow-environment
  volumes:
    - ./dags:/srv/airflow/dags:ro
    - secrets:/srv/secrets
    - logs:/srv/airflow/logs
    - data:/srv/airflow/data
    - workspace:/srv/workspace
  depends_on:
    airflow-migrate: { condition: service_completed_successfully }

x-worker: &worker
  <<: *image
  restart: unless-stopped
  command: spark-class org.apache.spark.deploy.worker.Worker spark://spark-master:7077
  # NCCL and torch's DataLoader pass tensors through shared memory, of which Docker gives 64 MB.
  shm_size: 2gb
  stop_grace_period: 45s # for the ranks to save
  volumes:
    - data:/srv/airflow/data:ro
    - workspace:/srv/workspace
  depends_on:
    spark-master: { condition: service_healthy }
  healthcheck:
    <<: *checks
    # The worker names its master's page once the master has taken it in.
    test: curl -fsS http://$$SPARK_LOCAL_IP:8081/json/ | grep -q '"masterwebuiurl" *. *"http'

x-worker-environment: &worker-environment
  SPARK_WORKER_CORES: ${WORKER_CORES:-2}
  SPARK_WORKER_MEMORY: ${WORKER_MEMORY:-2g}
  SPARK_WORKER_DIR: /srv/spark
  SPARK_WORKER_WEBUI_PORT: "8081"

services:
  secrets:
    <<: *image
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cpu
    pull_policy: build
    command: python /srv/docker/make_secrets.py /srv/secrets
    volumes:
      - ./docker:/srv/docker:ro
      - secrets:/srv/secrets

  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: airflow
      POSTGRES_DB: airflow
      POSTGRES_PASSWORD_FILE: /srv/secrets/database-password
    volumes:
      - secrets:/srv/secrets:ro
      - database:/var/lib/postgresql/data
    depends_on:
      secrets: { condition: service_completed_successfully }
    healthcheck:
      <<: *checks
      # Over TCP: while it sets itself up, a passing server answers on the socket.
      test: pg_isready --host 127.0.0.1 --username airflow

  airflow-migrate:
    <<: *airflow
    restart: "no"
    command: airflow db migrate
    depends_on:
      postgres: { condition: service_healthy }

  airflow-api:
    <<: *airflow
    command: airflow api-server --host airflow-api --port 8080
    ports:
      - 127.0.0.1:${AIRFLOW_PORT:-8080}:8080
    healthcheck:
      <<: *checks
      test: curl -fsS http://airflow-api:8080/api/v2/monitor/health | grep -q '"metadatabase":{"status":"healthy"'

  airflow-dag-processor:
    <<: *airflow
    command: airflow dag-processor
    healthcheck:
      <<: *checks
      test: curl -fsS http://airflow-api:8080/api/v2/monitor/health | grep -q '"dag_processor":{"status":"healthy"'

  # Tasks run here, and with them Spark's driver and the ranks of launcher="local".
  airflow-scheduler:
    <<: *airflow
    command: airflow scheduler --skip-serve-logs
    hostname: airflow-scheduler
    shm_size: 2gb
    environment:
      <<: *airflow-environment
      SPARK_LOCAL_IP: airflow-scheduler
    depends_on:
      airflow-api: { condition: service_healthy }
      spark-master: { condition: service_healthy }
    healthcheck:
      <<: *checks
      test: curl -fsS http://airflow-api:8080/api/v2/monitor/health | grep -q '"scheduler":{"status":"healthy"'

  spark-master:
    <<: *image
    restart: unless-stopped
    command: spark-class org.apache.spark.deploy.master.Master --host spark-master --port 7077 --webui-port 8081
    environment:
      SPARK_LOCAL_IP: spark-master
      SPARK_MASTER_OPTS: -Dspark.master.rest.enabled=false
    ports:
      - 127.0.0.1:${SPARK_UI_PORT:-8081}:8081
    depends_on:
      secrets: { condition: service_completed_successfully } # which builds the image
    healthcheck:
      <<: *checks
      test: curl -fsS http://spark-master:8081/json/ | grep -q '"status" *. *"ALIVE"'

  spark-worker-1:
    <<: *worker
    hostname: spark-worker-1
    environment:
      <<: *worker-environment
      SPARK_LOCAL_IP: spark-worker-1

  spark-worker-2:
    <<: *worker
    hostname: spark-worker-2
    environment:
      <<: *worker-environment
      SPARK_LOCAL_IP: spark-worker-2

volumes:
  data:
  database:
  logs:
  secrets:
  workspace:
