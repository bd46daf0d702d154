# Build from the repository's root, on top of your single-user image:
#   docker build -f jupyter-config/jupyterhub/Dockerfile --build-arg BASE=your-image .
ARG BASE
FROM ${BASE}

RUN --mount=type=bind,target=/tmp/nbmem pip install --no-cache-dir /tmp/nbmem
COPY jupyter-config/jupyterhub/ipython_config.py /etc/ipython/ipython_config.py

# A dead kernel's journal is kept in each user's home. If that does not persist, set NBMEM_HOME to a
# folder that does. DataLoader workers also need more than a container's default 64 MiB of /dev/shm:
# `nbmem doctor` prints the setting for Docker and for Kubernetes.
