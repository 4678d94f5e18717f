# Mutual TLS: every party must show a certificate from the same authority. See docs/cluster.md.
#
#     sh docker/make-certificates.sh
#     docker compose -f docker-compose.yml -f docker-compose.tls.yml up --build

x-tls: &tls
  DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /run/secrets/ca.pem

services:
  scheduler:
    environment:
      <<: *tls
      DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /run/secrets/scheduler.pem
    secrets: [ca.pem, scheduler.pem]

  worker:
    environment:
      <<: *tls
      DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /run/secrets/worker.pem
    secrets: [ca.pem, worker.pem]

  client:
    environment:
      <<: *tls
      DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /run/secrets/client.pem
    secrets: [ca.pem, client.pem]

secrets:
  ca.pem:
    file: certs/ca.pem
  scheduler.pem:
    file: certs/scheduler.pem
  worker.pem:
    file: certs/worker.pem
  client.pem:
    file: certs/client.pem
