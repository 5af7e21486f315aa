# docker build -t eightfold .    See docs/deploying.md.
FROM python:3.12-slim

# Triton compiles a small C launcher when it first runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# PyTorch's wheels bring CUDA's libraries. The driver comes from the host.
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir /source

# Models, verdicts and compiled kernels all go under the home folder. Mount a volume there.
RUN useradd --create-home --uid 1000 eightfold
USER 1000
EXPOSE 8000
ENTRYPOINT ["eightfold", "serve", "--host", "0.0.0.0"]
