global:
  scrape_interval: 30s

rule_files: [rules.yml]

scrape_configs:
  - job_name: sensord # rules.yml selects this job name.
    static_configs:
      - targets: ["127.0.0.1:8080"]
    # If the daemon has an http_token:
    # authorization: {credentials_file: /etc/prometheus/sensord_http_token}
