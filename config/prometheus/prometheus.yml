global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: forebay
    # Any key may read /metrics. Leave these two lines out for a gateway that has none.
    authorization:
      credentials_file: forebay.key
    static_configs:
      - targets: ["127.0.0.1:8000"]
