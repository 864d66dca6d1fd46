apiVersion: 1
providers:
  - name: injflood
    folder: injflood
    type: file
    options:
      path: /etc/grafana/dashboards
