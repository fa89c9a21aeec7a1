# chiscope's dependencies with vLLM, for NVIDIA GPUs. `ray job submit` brings the code itself.
FROM python:3.12-slim-bookworm

# Triton builds its launchers with gcc, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt /tmp/chiscope/
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --constraint /tmp/chiscope/constraints.txt \
        --requirement /tmp/chiscope/pyproject.toml --extra vllm --extra s3 --extra gcs \
        --extra atlas boto3 google-api-python-client

ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility

# For a RayJob, which has no working folder to upload.
WORKDIR /opt/chiscope
COPY . .
