# The service and the agent in separate containers. See docs/images.md.
#
#   berth image build all
#   docker compose up --detach
#   docker compose run --rm agent agent run --model openai-chat:NAME --sandbox KEY PROMPT
#   BERTH_MODEL=openai:NAME docker compose --profile agents up --detach

x-hardened: &hardened
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  pids_limit: 1024

x-agent: &agent
  <<: *hardened
  image: ${BERTH_AGENT_IMAGE:-berth-agent}
  # As PID 1, berth would ignore every signal for which it has no handler.
  init: true
  environment:
    BERTH_URL: http://service:7420
    BERTH_TOKEN_FILE: /run/berth/token
    # These come from the shell that runs Compose.
    OPENAI_BASE_URL:
    OPENAI_API_KEY:
    ANTHROPIC_API_KEY:
  # For a model server on the host.
  extra_hosts:
    - host.docker.internal:host-gateway
  depends_on:
    service:
      condition: service_healthy

services:
  service:
    <<: *hardened
    image: ${BERTH_SERVICE_IMAGE:-berth-service}
    command:
      - serve
      - --config=/etc/berth/berth.toml
      - --data-dir=/var/lib/berth
      - --listen=0.0.0.0:7420
      # Only this file's own network and the host's loopback reach the port.
      - --allow-plaintext
      - --write-token=/run/berth/token
    # For the health check, and for `docker compose exec service berth ...`.
    environment:
      BERTH_URL: http://127.0.0.1:7420
      BERTH_TOKEN_FILE: /run/berth/token
    ports:
      - "127.0.0.1:${BERTH_PORT:-7420}:7420"
      - "127.0.0.1:${BERTH_PREVIEW_PORT:-7424}:7424"
    volumes:
      # Whoever holds this socket is root on the host, so no other container gets it.
      - type: bind
        source: ${BERTH_DOCKER_SOCKET:-/var/run/docker.sock}
        target: /var/run/docker.sock
      - type: bind
        source: ${BERTH_CONFIG:-./berth.toml}
        target: /etc/berth/berth.toml
        read_only: true
      - data:/var/lib/berth
      - token:/run/berth
    tmpfs:
      - /tmp:size=64m
    healthcheck:
      test: [CMD, berth, doctor, --service-only]
      interval: 3s
      timeout: 10s
      start_period: 60s
    restart: unless-stopped
    stop_grace_period: 30s

  # It runs once per prompt, so `up` leaves it out.
  agent:
    <<: *agent
    profiles: [agent]
    volumes:
      - token:/run/berth:ro
    tmpfs:
      - /tmp:size=64m
      - /home/agent:size=64m,uid=10001,mode=700

  # These two need a model, so they have a profile.
  agents:
    <<: *agent
    profiles: [agents]
    command:
      - agent
      - serve
      - --config=/etc/berth/agent.toml
      - --model=${BERTH_MODEL:-}
      - --listen=0.0.0.0:7422
      - --allow-plaintext
    ports:
      - "127.0.0.1:${BERTH_AGENT_PORT:-7422}:7422"
    volumes:
      - token:/run/berth:ro
      - threads:/home/agent
      - type: bind
        source: ${BERTH_AGENT_CONFIG:-./agent.toml}
        target: /etc/berth/agent.toml
        read_only: true
    restart: unless-stopped

  console:
    <<: *agent
    profiles: [agents]
    command: [console, --listen=0.0.0.0:7423, --allow-plaintext]
    # It gets no token and no model's key.
    environment:
      BERTH_URL: http://service:7420
      BERTH_AGENT_URL: http://agents:7422
    ports:
      - "127.0.0.1:${BERTH_CONSOLE_PORT:-7423}:7423"
    restart: unless-stopped

volumes:
  data:
  threads:
  token:
