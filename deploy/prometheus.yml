# Copy alerts.yml, and the cluster's keys/ca.pem and keys/reader.token, into the folder of this file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One job for each cluster, with a name that starts with twinlog.
  - job_name: twinlog
    scheme: https
    tls_config: {ca_file: ca.pem}
    authorization: {credentials_file: reader.token}
    static_configs:
      # The hosts as `init --hosts` was given them, since the certificates name those.
      - targets: [a.example.com:7400, b.example.com:7400, witness.example.com:7400]
