# Gives each Spark worker one NVIDIA GPU:
#   docker compose -f docker-compose.yml -f docker/compose.gpu.yml up --wait

x-worker: &worker
  shm_size: 8gb
  volumes:
    - ./docker:/srv/docker:ro
  environment:
    SPARK_WORKER_OPTS: >-
      -Dspark.worker.resource.gpu.amount=1
      -Dspark.worker.resource.gpu.discoveryScript=/srv/docker/find-gpus.sh

services:
  secrets:
    build:
      args:
        TORCH_INDEX: "" # pip's default index has the build for CUDA

  spark-worker-1:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${WORKER_1_GPU:-0}"], capabilities: [gpu] }

  spark-worker-2:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${WORKER_2_GPU:-1}"], capabilities: [gpu] }
