# One distributed run against the reference target, watched by Prometheus and Grafana. See docs/deployment.md.
#
#   docker compose up --build --detach        then open http://127.0.0.1:3000
#   WORKERS=4 TARGET_FLAGS="--defect limiter-before-replay" docker compose up --detach
name: injflood

x-injflood: &injflood
  build: .
  init: true
  cap_drop: [ALL]

x-health: &health
  interval: 2s
  timeout: 5s
  retries: 30

services:
  master:
    <<: *injflood
    command: >-
      run /etc/injflood/plan.toml --out /runs/latest
      --master --master-bind-host=0.0.0.0 --expect-workers ${WORKERS:-2} --expect-workers-max-wait 120
    volumes:
      - ./examples/compose/plan.toml:/etc/injflood/plan.toml:ro
      - runs:/runs
    depends_on:
      target: {condition: service_healthy}
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *health
      # It only connects: the run would take a regular GET of /metrics for a scraper, and wait for it.
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9646), 3)"]

  # A worker has no port to check. The master watches it, and it ends when the master does.
  worker:
    <<: *injflood
    command: run --worker --master-host=master
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      master: {condition: service_healthy}

  # Never publish its ports: --allow-any-server lets it connect to the workers, and lets a caller start a program.
  target:
    <<: *injflood
    command: >-
      demo --host 0.0.0.0 --port 8000 --admin-port 8100 --allow-any-server
      --redis redis://redis:6379/0 --provider http://master:9900 ${TARGET_FLAGS:-}
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]

  redis:
    image: redis:7.4.2-alpine
    command: [redis-server, --bind, 0.0.0.0, --protected-mode, "no", --save, ""]
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, ping]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *health
      # Scraping begins some seconds after the server is ready, and the run must not start before it.
      test: [CMD-SHELL, "promtool query instant http://127.0.0.1:9090 up | grep -q job"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=0.0.0.0:9093
      - --cluster.listen-address=
    volumes:
      - ./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]
    healthcheck:
      <<: *health
      test: [CMD, amtool, "--alertmanager.url=http://127.0.0.1:9093", config, show]

  grafana:
    image: grafana/grafana:11.6.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/volume.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  runs:
  prometheus:
  alertmanager:
