# synvis on machines that you already have. Replace each FILL_ value. Each needs SSH, and Docker
# that can pull your image, on a network that only you can reach. For a shared disk, add
# "-v /data:/data" to run_options.
cluster_name: synvis
min_workers: 2  # both are the number of worker_ips
max_workers: 2

provider:
  type: local
  head_ip: FILL_HEAD_IP
  worker_ips: [FILL_WORKER_IP_1, FILL_WORKER_IP_2]

auth:
  ssh_user: FILL_USER

docker:
  image: FILL_IMAGE  # built from the Dockerfile
  container_name: synvis
  run_options:
    - --ulimit nofile=65536:65536
    # Ray adds NVIDIA's runtime on a machine with a GPU, but does not name the devices.
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility

auth_mode: token  # `ray up` makes a token if you have none, and ships it to every node

# These run on the machine, before the container starts.
initialization_commands:
  - chmod 700 /tmp/ray_tmp_mount/synvis  # the token lies in here
  # A container that starts before the GPU's driver is up never sees the GPU.
  - >-
    ! grep -qs 0x10de /sys/bus/pci/devices/*/vendor ||
    timeout 900 sh -c 'until nvidia-smi; do sleep 5; done'

# The token arrives with mode 600 and belongs to the SSH user, who need not be the image's user.
setup_commands:
  - sudo chgrp "$(id -g)" ~/.ray/auth_token && sudo chmod 640 ~/.ray/auth_token
head_setup_commands: []

# A submitted job runs in the folder where its node's Ray started, on a worker too.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/synvis && ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - cd ~/synvis && ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
