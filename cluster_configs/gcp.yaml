# synvis on Google Cloud. Replace each FILL_ value, and run gcp-setup.sh once.
cluster_name: synvis
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: FILL_PROJECT
  cache_stopped_nodes: false  # delete idle nodes; a stopped one still pays for its disk

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no tasks run here
    node_config: &node
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: {diskSizeGb: 150, sourceImage: FILL_SOURCE_IMAGE}
      # A network of its own: the default one lets anyone reach SSH.
      networkInterfaces:
        - subnetwork: projects/FILL_PROJECT/regions/us-central1/subnetworks/synvis
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      serviceAccounts:
        - email: synvis-head@FILL_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  # Every job survives losing a worker, so workers are preemptible.
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config: &worker
      <<: *node
      machineType: n2d-standard-16
      scheduling: [{preemptible: true}, {onHostMaintenance: TERMINATE}]
      serviceAccounts:
        - email: synvis-worker@FILL_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/devstorage.read_write]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    node_config:
      <<: *worker
      machineType: g2-standard-16
      metadata: {items: [{key: install-nvidia-driver, value: "True"}]}

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: synvis
  run_options: ["--ulimit nofile=65536:65536", "--env RAY_AUTH_MODE=token", "--env RAY_USAGE_STATS_ENABLED=0"]

# Run `ray up` from the repository's root, after `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/synvis/synvis: ./synvis
  ~/synvis/jobs: ./jobs
  ~/synvis/requirements.txt: ./cluster_configs/requirements.txt

setup_commands:
  - pip install -r ~/synvis/requirements.txt
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/synvis && PYTHONPATH=~/synvis ray start --head --port=6379 --num-cpus=0
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - PYTHONPATH=~/synvis ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
