# The daemon on a GPU: docker compose -f compose.yaml -f compose.cuda.yaml up -d
services:
  sensord:
    image: sensord:cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
