# A Dask cluster on one machine. See docs/cluster.md.
#
#     docker compose up --build --scale worker=4

x-service: &service
  build: .
  init: true
  environment: &environment
    DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
  volumes:
    - data:/data

x-after-scheduler: &after-scheduler
  scheduler:
    condition: service_healthy

services:
  scheduler:
    <<: *service
    command: [dask, scheduler, --port, "8786", --dashboard-address, ":8787"]
    environment:
      <<: *environment
      # Each of these would keep the data of old tasks in the scheduler's memory.
      DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH: "0"
      DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING: "False"
    # Whoever reaches these ports can run code on the cluster, so they stay on this machine.
    ports:
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8787/health")
      interval: 5s
      timeout: 5s
      retries: 12
    mem_limit: 2g
    restart: unless-stopped

  worker:
    <<: *service
    # Dask's limit is under the container's, so Dask restarts the worker before the kernel kills it.
    command: [dask, worker, --nthreads, "1", --memory-limit, 1.8GiB, --no-dashboard]
    depends_on: *after-scheduler
    deploy:
      replicas: 2
    mem_limit: 2g
    restart: unless-stopped

  client:
    <<: *service
    command: [python, examples/cluster.py, --cache, /data/cache]
    depends_on:
      <<: *after-scheduler
      worker:
        condition: service_started
    mem_limit: 2g

volumes:
  data:
