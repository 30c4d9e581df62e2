# Keys and passwords are never values, because Helm stores those in the release.
secrets:
  # A Secret with keys/*.key and nothing else. It is the only one that the engines see.
  watermarkKeys: dandyroll-watermark-keys
  # A Secret with the rest of keys/, such as signing.pem and signing.pub, and any other secret file that `settings` names as keys/NAME.
  keys: dandyroll-keys
  # A Secret whose `url` is the Redis URL.
  redis: dandyroll-redis
  # To mount keys from a secret manager in place of the first two Secrets, name two SecretProviderClasses of the
  # Secrets Store CSI Driver. The gateway's lists every file of both Secrets, and vLLM's only the *.key files.
  providerClass: {gateway: "", vllm: ""}
  pull: []

# A name to the tenant's file: as a mapping, or as text with --set-file tenants.acme=config/tenants/acme.yaml
tenants: {}

# Each key's tenants and dates, with no secret: --set-file keys=config/keys.yaml
keys: {}

# Goes into dandyroll.yaml. `backends` here are served beside the chart's own vLLM.
settings: {}

# How long open requests may take to finish when a gateway or an engine stops. It also sets the grace periods.
drainSeconds: 120

gateway:
  # Built from deploy/docker/gateway.Dockerfile.
  image: ""
  workers: 2
  # With autoscaling, the least number.
  replicas: 2
  autoscaling:
    enabled: true
    maxReplicas: 10
    cpuPercent: 60
  resources:
    requests: {cpu: 2, memory: 1Gi}
    limits: {memory: 4Gi}
  # For each pod. It must hold settings.spool.size (1GB by default), and the tokenizers that detection downloads.
  volume: {size: 4Gi, storageClass: ""}
  serviceType: ClusterIP
  # An existing one, by which a secret manager or S3 knows the pods.
  serviceAccount: ""
  # Such as OTEL_EXPORTER_OTLP_ENDPOINT or HF_TOKEN, in Kubernetes' own form.
  env: []
  nodeSelector: {}
  tolerations: []

vllm:
  # Each replica is a plugin backend of its own. With 0, list your engines in settings.backends.
  replicas: 1
  # Built from deploy/docker/vllm.Dockerfile.
  image: ""
  model: ""
  args: []
  serviceAccount: ""
  resources:
    limits: {nvidia.com/gpu: 1}
  # For each pod: the model and compiled kernels.
  volume: {size: 100Gi, storageClass: ""}
  env: []
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# A CronJob that writes last month's signed bundle into settings.archive, as _bundles/YYYY-MM.zip.
bundle:
  enabled: false
  schedule: "0 3 1 * *"  # in UTC
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi}

# Lists of NetworkPolicy peers. To shield an engine of your own in this namespace, label it dandyroll/engine: RELEASE.
networkPolicy:
  enabled: true
  # Who may call the gateway. Empty means anyone.
  clients: []
  # Who may scrape the gateway. Empty means no one.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Who may scrape vLLM. Its metrics share the API's port, so these can also generate without a mark.
  engineScrapers: []

# For the Prometheus Operator.
monitoring:
  podMonitor: false
  # --set-file monitoring.rules=deploy/monitoring/alerts.yaml
  rules: ""
  labels: {}
