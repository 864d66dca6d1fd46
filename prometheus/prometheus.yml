global:
  scrape_interval: 1s # a run may last only ten seconds
  evaluation_interval: 1s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: injflood
    static_configs:
      - targets: ["master:9646"]
