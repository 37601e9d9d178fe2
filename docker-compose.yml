# IMAGES=~/Pictures docker compose up: see docs/deployment.md.

x-images: &images
  type: bind
  # Not a required variable, since `exec`, `logs` and `down` must work without it. The default
  # doesn't exist, so `up` fails with its name.
  source: ${IMAGES:-./set-IMAGES-to-a-folder-of-images}
  target: /images
  read_only: true
  bind:
    create_host_path: false

# In the short syntax, a MODELS without a leading dot or slash would be the name of a volume.
x-models: &models
  type: bind
  source: ${MODELS:-.}
  target: /models
  read_only: true
  bind:
    create_host_path: false

x-settings: &settings
  # True only while each of the ports below begins with 127.0.0.1.
  SERUPA_LOOPBACK_PORT: "true"
  SERUPA_API_KEY:
  SERUPA_READ_KEY:
  SERUPA_PUBLIC:
  SERUPA_PUBLIC_FIELDS:
  SERUPA_CORS_ORIGINS:
  SERUPA_ALLOWED_HOSTS:
  SERUPA_ROOT_PATH:
  SERUPA_MAX_MEGAPIXELS:
  SERUPA_MAX_UPLOAD_MB:
  SERUPA_QUEUE_REQUESTS:
  SERUPA_QUEUE_MB:
  SERUPA_USER_AGENT:

x-service: &service
  build: { context: ., target: serve }
  init: true
  stop_grace_period: 35s

x-database-url: &database-url
  postgresql://serupa:${POSTGRES_PASSWORD:-}@postgres/serupa

x-replica: &replica
  <<: *service
  profiles: [replicas]
  command: [serve, --host, 0.0.0.0]
  environment:
    <<: *settings
    SERUPA_DATABASE_URL: *database-url
  volumes: [*images]
  depends_on: [indexer]
  restart: on-failure # Until the indexer has made the collection.

services:
  serupa:
    <<: *service
    environment:
      <<: *settings
      ENCODER:
    volumes: [*images, *models, "collection:/data"]
    ports: ["127.0.0.1:${PORT:-8000}:8000"]

  train:
    profiles: [train]
    build: { context: ., target: train }
    working_dir: /models
    volumes: [*images, { <<: *models, read_only: false }]

  postgres:
    profiles: [replicas]
    image: docker.io/library/postgres:17
    environment:
      POSTGRES_USER: serupa
      POSTGRES_PASSWORD:
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, serupa]
      interval: 2s
      retries: 30

  indexer:
    <<: *service
    profiles: [replicas]
    command: [watch]
    healthcheck: { disable: true }
    environment:
      <<: *settings
      SERUPA_DATABASE_URL: *database-url
      ENCODER:
    volumes: [*images, *models]
    depends_on:
      postgres: { condition: service_healthy }

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]

volumes:
  collection:
  database:
