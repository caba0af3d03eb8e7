# From the repository's root: docker build --platform linux/amd64 -f cluster_configs/Dockerfile .
# Also for GPUs: torch's wheels bring their own CUDA 13, and the machine gives the driver.
FROM rayproject/ray:2.61.0-py314-cpu
ENV RAY_USAGE_STATS_ENABLED=0
COPY cluster_configs/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir -r /tmp/requirements.txt
# Docker would make this folder, as root, to mount the token in it.
RUN mkdir -p /home/ray/.ray
WORKDIR /home/ray/synvis
COPY pyproject.toml README.md LICENSE ./
COPY jobs jobs
COPY synvis synvis
RUN pip install --no-cache-dir --no-deps .
