# Variables come from your shell, or from a .env file beside this one.
services:
  gptserve:
    build: .
    ports:
      - "127.0.0.1:${GPTSERVE_PORT:-8000}:8000"
    environment:
      - GPTSERVE_MODEL # checkpoints/mine.safetensors, a hub name, or several; unset, the bundled model
      - GPTSERVE_CHAT_TEMPLATE # a file under checkpoints/
      - GPTSERVE_POOLING
      - GPTSERVE_BACKEND
      - GPTSERVE_DTYPE
      - GPTSERVE_THREADS
      - GPTSERVE_MAX_BATCH
      - GPTSERVE_MAX_QUEUE
      - GPTSERVE_KV_MEMORY
      - GPTSERVE_SPECULATION
      - GPTSERVE_PREFIX_CACHE
      - GPTSERVE_PREFIX_CACHE_MEMORY
      - GPTSERVE_CACHE_SCOPE
      - GPTSERVE_API_KEY
      - GPTSERVE_TRUSTED_PROXY
      - GPTSERVE_CORS_ORIGIN
      - GPTSERVE_ALLOWED_HOST=${GPTSERVE_ALLOWED_HOST:-gptserve} # with no key, the names besides localhost
      - GPTSERVE_LOG_FORMAT
      - HF_TOKEN
    read_only: true
    tmpfs:
      - /tmp
    volumes:
      - ./checkpoints:/data/checkpoints:ro
      - kernels:/cache/gptserve # compiled kernels, and converted and packed models
      - hub:/cache/huggingface
    init: true # so that a signal also ends a server that is still loading
    stop_grace_period: 30s # longer than the server's 20 s drain

  # docker compose run --rm train my_text.txt --out checkpoints/mine.safetensors
  train:
    build: .
    profiles: [train] # so that `up` does not start it
    user: root
    entrypoint: [as-checkpoints-owner, gptserve, train]
    command: [--help]
    environment:
      - HF_TOKEN
    volumes:
      - .:/data:ro
      - ./checkpoints:/data/checkpoints
    init: true
    stop_grace_period: 2m # for saving

volumes:
  kernels:
  hub:
